import dataclasses
import itertools
import json
import random
from collections import Counter

import matplotlib.pyplot as plt
import nbutils
import pytest
import torch
from hypothesis import given, settings, strategies as st
from nbutils.audit.shapes.buckets import ACCEPTABLE_PADDING, propose
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.pytorch.training import BATCH, IDS, llama, network, state_of


class Does(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer, self.kept = step, nn.Linear(4, 4), torch.zeros(0, 4)

    def forward(self, x, y=None):
        return self.step(self, self.layer(x), y)


def plain(m, x, y):
    return x.relu().sum(-1) if y is None else x.sum() + y.sum()


def of_shapes(*shapes):
    return [{"x": torch.ones(*shape, 4)} for shape in shapes]


def keeping(*counts, rows=9):
    return [{"x": torch.ones(rows, 4), "y": torch.arange(rows) < count} for count in counts]


def test_a_signature_is_an_operation_with_its_shapes_and_dtypes():
    model = Does(lambda m, x, y: x + x + x + x.sum())
    model.layer = nn.Identity()
    batches = [*of_shapes([2], [2], [3], [2]), {"x": torch.ones(2, 4).double()}]
    report = nbutils.audit_shapes(model, iter(batches))
    assert report.new_per_batch == [3, 0, 3, 0, 3] and report.recompiling == [2, 4]
    assert [(s.sizes, s.batches) for s in report.sources] == [
        (["2-D float32", "2-D float64"], [4]),
        ([2, 3], [2]),
    ]


def offsets(*numbers):
    return [{"x": torch.ones(9, 4), "y": number} for number in numbers]


STREAMS = {
    "an offset": (lambda m, x, y: x[y : y + 2].relu(), offsets(0, 2, 2, 4, 0, 6)),
    "a factor": (lambda m, x, y: x * y, offsets(0.5, 0.5, 0.25, 0.5)),
    "a number in a tensor": (lambda m, x, y: x * torch.tensor([y]), offsets(3, 3, 4, 5)),
    "a count": (lambda m, x, y: sum(m.layer(x) for _ in range(y)), offsets(2, 2, 3, 2, 4)),
    "fixed": (plain, of_shapes([8], [8], [8])),
    "a short last batch": (plain, of_shapes([8], [8], [8], [3])),
    "lengths that come back": (plain, of_shapes([2, 5], [2, 7], [2, 5], [2, 9], [2, 7])),
    "a mask": (lambda m, x, y: x[y].relu().sum(), keeping(3, 3, 5, 3, 6, 5)),
    "a length read back": (lambda m, x, y: x[: y.sum().item()].relu().sum(), keeping(3, 3, 5, 3, 6, 5)),
    "a new pairing": (
        plain,
        [{"x": torch.ones(x, 4), "y": torch.ones(y)} for x, y in [(2, 5), (3, 6), (2, 6), (2, 5)]],
    ),
}


@pytest.mark.parametrize(("step", "batches"), STREAMS.values(), ids=STREAMS)
def test_the_batches_that_it_names_are_those_that_torch_compile_recompiles(step, batches):
    graphs, compiled_in = [], []
    torch.compiler.reset()
    model = Does(step)
    compiled = torch.compile(
        model, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for index, batch in enumerate(batches):
        graphs.clear()
        with torch.no_grad():
            compiled(**batch)
        compiled_in += [index] * bool(graphs)
    report = nbutils.audit_shapes(model, batches)
    assert [0, *report.recompiling] == compiled_in
    with_new = [index for index, count in enumerate(report.new_per_batch) if count]
    assert with_new == compiled_in or "the later ones add none" not in repr(report)
    assert report.ok == bool(report) == (compiled_in == [0])
    assert sum(source.signatures for source in report.sources) == sum(report.new_per_batch[1:])


def test_a_changing_number_is_traced_to_its_line_and_outside_the_model_only_mentioned():
    step, batches = STREAMS["an offset"]
    (source,) = nbutils.audit_shapes(Does(step), batches).sources
    assert (source.kind, source.place.line) == ("number", step.__code__.co_firstlineno)
    counts = itertools.count()
    assert not nbutils.audit_shapes(Does(lambda m, x, y: x * torch.tensor(next(counts))), of_shapes([2]) * 3)
    report = nbutils.audit_shapes(Does(plain), batches, run=lambda m, b: m(b["x"]) * b["y"])
    assert report.ok and "a Python number that changes" in report.unseen[0]


@pytest.mark.parametrize("layers", [1, 5])
def test_layers_that_are_dropped_at_random(layers):
    dice, depths = random.Random(0), []

    def step(m, x, y):
        depths.append(depth := layers if not depths else sum(dice.random() < 0.5 for _ in range(layers)))
        for _ in range(depth):
            x = m.layer(x)
        return x

    report = nbutils.audit_shapes(Does(step), of_shapes([2]) * 12)
    assert report.recompiling == sorted({depths.index(depth) for depth in depths} - {0})
    assert not report.ok and {source.kind for source in report.sources} == {"sequence"}
    assert not any(report.new_per_batch[1:]) and "add none" not in report.finding


def test_a_cache_that_the_first_call_of_each_size_fills_is_no_changing_sequence():
    masks = {}

    def step(m, x, y):
        masks[len(x)] = masks[len(x)] if len(x) in masks else torch.ones_like(x).tril()
        return x * masks[len(x)]

    assert nbutils.audit_shapes(Does(step), of_shapes([2], [3], [2], [3], [2])).recompiling == [1]


@pytest.mark.parametrize(
    "lengths", [[(5, 1), (7, 1)], [(10, 30), (11, 70), (50, 71)], [(2, 2), (9, 9), (40, 40)]]
)
def test_padding_to_the_buckets_leaves_fewer_compilations(lengths):
    def audit(lengths):
        return nbutils.audit_shapes(
            Does(plain), [{"x": torch.ones(2, x, 4), "y": torch.ones(2, y)} for x, y in lengths]
        )

    report = audit(lengths)
    buckets = {name: source.buckets for source in report.sources for name in source.name.split(", ")}
    padded = [
        [min(b for b in buckets.get(name, [n]) if b >= n) for name, n in zip("xy", pair, strict=True)]
        for pair in lengths
    ]
    assert len(audit(padded).recompiling) < len(report.recompiling)


@pytest.mark.slow
def test_a_training_llama_recompiles_in_the_same_batches():
    from torch._dynamo.testing import CompileCounterWithBackend

    def step(model, batch):
        model.zero_grad()
        model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()

    batches = [{"input_ids": torch.ones(shape).long()} for shape in [(2, 4), (2, 4), (2, 6), (2, 4), (1, 6)]]
    torch.compiler.reset()
    model, counter = llama(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, dynamic=False, backend=counter)
    totals = [0] + [step(compiled, batch) or counter.frame_count for batch in batches]
    counts = nbutils.audit_shapes(compiled, batches, run=step).new_per_batch
    assert [after > before for before, after in itertools.pairwise(totals)] == list(map(bool, counts))


def test_a_loaders_short_last_batch_in_training():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    before, data = state_of(model, optimizer), TensorDataset(*BATCH.values())
    report = nbutils.audit_shapes(model, DataLoader(data, 4, shuffle=True), run=step)
    (source,) = report.sources
    assert (source.name, source.sizes, source.buckets) == ("inputs[0], inputs[1]", [2, 4], [4])
    assert source.padding == pytest.approx(2 / 6) and "drop the short batch" in repr(report)
    assert state_of(model, optimizer) == before
    even = nbutils.audit_shapes(model, DataLoader(data, 2), run=step)
    assert even.new_per_batch[1:] == [0, 0] and not even.sources and "the later ones add none" in repr(even)


def test_padding_text_to_the_proposed_buckets_costs_what_it_said():
    def batches(lengths):
        return [{"input_ids": (ids := torch.ones(2, n).long()), "attention_mask": ids} for n in lengths]

    model, lengths = llama(), [5, 6, 7, 30, 31, 33, 6, 64, 60, 32]
    (source,) = nbutils.audit_shapes(model, batches(lengths)).sources
    assert (source.name, source.buckets) == ("input_ids, attention_mask", [7, 33, 64])
    padded = [min(bucket for bucket in source.buckets if bucket >= length) for length in lengths]
    assert source.padding == pytest.approx(sum(padded) / sum(lengths) - 1)
    assert nbutils.audit_shapes(model, batches(padded)).recompiling == [3, 7]


def test_picture_sizes_and_the_batch_size_are_told_apart():
    @dataclasses.dataclass
    class Batch:
        pixels: torch.Tensor

    shapes = [(4, 3, 8, 16), (4, 3, 16, 8), (4, 3, 8, 15), (2, 3, 8, 16)]
    batches = [Batch(torch.ones(shape)) for shape in shapes]
    report = nbutils.audit_shapes(nn.Conv2d(3, 1, 3), batches, run=lambda model, batch: model(batch.pixels))
    assert [(s.name, s.batches, s.buckets) for s in report.sources] == [
        ("pixels", [1, 2], [(8, 16), (16, 8)]),
        ("pixels", [3], [4]),
    ]
    assert "Pad to 8 x 16 or 16 x 8" in repr(report) and json.dumps(report.as_json())


BY_VALUES = {
    "a mask": lambda m, x, y: x[y].exp(),
    "nonzero": lambda m, x, y: x[y.nonzero()[:, 0]].exp(),
    "where": lambda m, x, y: x[torch.where(y)].exp(),
    "unique": lambda m, x, y: y.cumsum(0).unique().exp(),
    "item": lambda m, x, y: x[: y.sum().item()].exp(),
    "tolist": lambda m, x, y: x[: sum(y.tolist())].exp(),
}


@pytest.mark.parametrize("step", BY_VALUES.values(), ids=BY_VALUES)
@pytest.mark.parametrize("inference", [False, True])
def test_a_shape_that_depends_on_values_is_one_source_with_all_that_follows(step, inference):
    def run(model, batch):
        with torch.inference_mode(inference):
            y = model(**batch)
            total = (y * torch.arange(len(y)).sum()).sum()
        if total.requires_grad:
            model.zero_grad(), total.backward()

    report = nbutils.audit_shapes(Does(step), keeping(2, 5, 2, 7), run=run)
    (source,) = report.sources
    assert (source.kind, source.batches, source.signatures) == (
        "values",
        [1, 3],
        sum(report.new_per_batch[1:]),
    )
    assert source.name == f"{__file__}:{step.__code__.co_firstlineno}" and source.place.phase == "forward"


def test_lines_and_inputs_that_vary_at_once_are_each_found():
    def step(m, x, y):
        kept = x[y].exp()
        first = x[: y.sum().item() + 1].sin()
        return kept.sum() + first.sum() + x.cos().sum()

    report = nbutils.audit_shapes(Does(step), keeping(2, 5) + keeping(7, rows=12))
    found = {
        source.place.source if source.place else source.name: source.batches for source in report.sources
    }
    assert found.keys() == {"kept = x[y].exp()", "first = x[: y.sum().item() + 1].sin()", "x, y"}
    assert (found["kept = x[y].exp()"], found["x, y"]) == ([1, 2], [2])


def test_a_number_that_is_read_and_happens_to_equal_a_size_is_not_blamed():
    model = Does(lambda m, x, y: torch.ones(len(x)) * y.item())
    batches = [{"x": torch.ones(rows, 4), "y": torch.tensor(5)} for rows in (3, 5)]
    assert [source.kind for source in nbutils.audit_shapes(model, batches).sources] == ["input"]


def test_a_line_that_other_values_would_change_is_mentioned():
    report = nbutils.audit_shapes(Does(BY_VALUES["a mask"]), keeping(2, 2))
    assert not report.sources and "Not seen: other shapes at test_shapes.py" in repr(report)
    assert "there was only one" in repr(nbutils.audit_shapes(Does(plain), keeping(2)))


def test_a_cache_that_grows_from_batch_to_batch():
    def step(m, x, y):
        m.kept = torch.cat([m.kept, x])
        return m.kept.softmax(0)

    model = Does(step)
    (source,) = nbutils.audit_shapes(model, of_shapes([2], [2], [2])).sources
    assert (source.kind, source.batches) == ("growth", [1, 2]) and "torch.cat" in source.place.source
    assert len(model.kept) == 0


def test_a_dense_block_does_not_grow():
    def step(m, x, y):
        for _ in range(4):
            x = torch.cat([x, m.layer(x[:, :4])], 1)
        return x

    assert not nbutils.audit_shapes(Does(step), of_shapes([2], [2])).sources


def test_generate_grows_its_cache_unless_it_is_static():
    def audit(**options):
        inputs = {"input_ids": IDS, "max_new_tokens": 20, "min_new_tokens": 20, **options}
        return nbutils.audit_shapes(llama().eval().generate, [inputs] * 2)

    growing, static = audit(), audit(cache_implementation="static")
    assert {source.kind for source in growing.sources} == {"growth"} and growing.new_per_batch[1] == 0
    assert any("cache_utils" in source.name for source in growing.sources)
    assert not any("cache_utils" in source.name for source in static.sources if source.kind == "growth")
    assert static.new_per_batch[0] < growing.new_per_batch[0]


def test_code_that_runs_for_the_first_time_is_not_blamed_on_a_shape():
    model, steps = network(), itertools.count(1)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, batch):
        model.zero_grad()
        model(batch["x"]).sum().backward()
        if next(steps) % 3 == 0:
            optimizer.step()

    (source,) = nbutils.audit_shapes(model, [BATCH] * 7, run=step).sources
    assert (source.kind, source.batches, source.place.user_source) == ("branch", [2], "optimizer.step()")
    assert source.is_allowed


def test_adding_to_gradients_is_not_blamed_on_values():
    report = nbutils.audit_shapes(network(), [BATCH] * 3, run=lambda m, b: m(b["x"]).sum().backward())
    assert [(source.kind, source.batches) for source in report.sources] == [("branch", [1])]


def test_on_an_accelerator_the_hosts_own_work_does_not_count(monkeypatch):
    """The meta device takes the path of a real one."""
    monkeypatch.setattr("nbutils.audit.call.Call.devices", [torch.device("meta")])
    monkeypatch.setattr("nbutils.audit.shapes.audit.synchronize", lambda device: None)
    sizes = itertools.count(1)
    report = nbutils.audit_shapes(
        nn.ReLU(), [torch.ones(3)] * 3, run=lambda model, x: (model(x), torch.ones(next(sizes)).sum())
    )
    assert report.new_per_batch == [1, 0, 0] and "Counted on meta" in repr(report)


def test_the_plot_has_a_bar_for_each_batch_that_adds_some():
    report = nbutils.audit_shapes(Does(plain), of_shapes([2], [2], [3]))
    plt.switch_backend("agg")
    report.plot()
    bars = [(bar.get_center()[0], bar.get_height()) for bar in plt.gca().patches]
    assert bars == [(0, report.new_per_batch[0]), (2, report.new_per_batch[2])]
    plt.close()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=9), st.integers(1, 4))
def test_buckets_are_the_fewest_and_best_that_trying_all_would_find(lengths, most):
    def padding(buckets):
        return sum(min(b for b in buckets if b >= length) for length in lengths) / sum(lengths) - 1

    def best(count):
        return min(padding([*c, max(lengths)]) for c in itertools.combinations(set(lengths), count - 1))

    buckets, cost = propose(Counter((length,) for length in lengths), most)
    assert cost == pytest.approx(padding([b for (b,) in buckets])) == pytest.approx(best(len(buckets)))
    assert len(buckets) == most or cost <= ACCEPTABLE_PADDING
    assert len(buckets) == 1 or best(len(buckets) - 1) > ACCEPTABLE_PADDING


def test_buckets_for_thousands_of_sizes_and_for_empty_ones():
    buckets, cost = propose(Counter((length,) for length in range(1, 4001)), 4)
    assert buckets == [(1000,), (2000,), (3000,), (4000,)] and cost == pytest.approx(0.25, abs=0.001)
    assert propose(Counter({(3,): 0, (5,): 0}), 4) == ([(5,)], 0)


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        (BATCH, {}, TypeError, "batches must yield inputs.*got a dict"),
        (3, {}, TypeError, "got a int"),
        ([], {}, ValueError, "yielded nothing"),
        ([{"input": BATCH["x"]}, (1, 2)], {}, TypeError, "batch 1 must map .* With run="),
        ([BATCH], {"buckets": 0}, ValueError, "buckets must be"),
    ],
)
def test_bad_input(batches, options, error, message):
    with pytest.raises(error, match=message):
        nbutils.audit_shapes(network(), batches, **options)
