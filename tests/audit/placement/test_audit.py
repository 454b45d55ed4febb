import copy
import inspect
import threading

import matplotlib.pyplot as plt
import nbutils
import numpy as np
import pytest
import torch
import transformers
from nbutils.audit.placement import audit
from torch import nn
from torch.nn import functional as F

from tests.devices import GPUS
from tests.pytorch.training import llama

X = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, 6.0]])


class Does(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("buffer", torch.ones(3))
        self.plain = torch.ones(3)

    def forward(self, x):
        return self.step(self, x * self.weight)


def run(model, x=X):
    return nbutils.audit_placement(model, {"x": x}, "cpu")


def assign(x, index, value):
    x[index] = value
    return x


def in_inference_mode(m, x):
    with torch.inference_mode():
        return x.view(3, 2).sum().item() + torch.ones(3).to(x.device) * m.weight[:3]


def in_full_precision(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return x @ x.T


def with_a_default_device(m, x):
    with torch.device(x.device):
        return x + torch.ones(3) + torch.tensor(2.0)


def in_bfloat16(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x / 3) @ x.T


# The step, the bytes of each upload, and the bytes of each sync.
CASES = {
    "clean": (lambda m, x: F.softmax(x + m.buffer, -1) @ x.T, [], []),
    "made on the device": (lambda m, x: x + torch.arange(3, device=x.device) + x.new_ones(3), [], []),
    "by the type's name": (lambda m, x: x + torch.ones(3, device=x.device.type), [], []),
    "already there": (lambda m, x: m.buffer.to(x.device) + torch.as_tensor(x, device=x.device), [], []),
    "host scalar": (lambda m, x: x * torch.tensor(2.0) + 1, [], []),
    "host only": (lambda m, x: x * m.plain.nonzero().sum().item() * len(m.plain.tolist()), [], []),
    "fill": (lambda m, x: assign(x, (slice(None), 0), 7), [], []),
    "masked fill": (lambda m, x: assign(x, x > 0, torch.tensor(0.0)), [], []),
    "one_hot": (lambda m, x: F.one_hot(x.argmax(1), 3), [], []),
    "known size": (lambda m, x: x.repeat_interleave(x.new_ones(2).long(), 0, output_size=2), [], []),
    "device index": (lambda m, x: x[:, x.argmax(1)], [], []),
    "reshaped in place": (lambda m, x: x.unsqueeze_(0).transpose_(1, 2).reshape(-1), [], []),
    "out": (lambda m, x: torch.add(x, 1, out=x.new_empty(0)).T, [], []),
    "autocast": (in_full_precision, [], []),
    "default device": (with_a_default_device, [4], []),
    "conjugate": (
        lambda m, x: torch.fft.fft(x) * torch.fft.fft(x).conj() + torch.fft.fft(x).conj().imag,
        [],
        [],
    ),
    "legacy new": (lambda m, x: x.data.new(3).fill_(1) + x.new(x.shape).zero_() + x.new([1, 2, 3]), [12], []),
    "legacy type": (lambda m, x: x + torch.ones(3).long().type(x.type()).type(torch.float32), [12], []),
    "legacy constructor": (lambda m, x: torch.Tensor([x.sum()]) + torch.LongTensor([x.argmax()]), [], [4, 8]),
    "module moved": (lambda m, x: nn.LayerNorm(3).to(x.device)(x), [12, 12], []),
    "autocast on": (in_bfloat16, [], []),
    "to": (lambda m, x: x + torch.ones(3).to(x.device), [12], []),
    "to a tensor": (lambda m, x: x + torch.ones(3).to(x), [12], []),
    "type_as": (lambda m, x: x + torch.ones(3).type_as(x), [12], []),
    "plain attribute": (lambda m, x: x + m.plain.to(x.device), [12], []),
    "copy_": (lambda m, x: x.copy_(torch.ones(2, 3)), [24], []),
    "tensor": (lambda m, x: x + torch.tensor([1, 2, 3], device=x.device), [24], []),
    "scalar tensor": (lambda m, x: x + torch.tensor(2.0, device=x.device), [4], []),
    "tensor of a tensor": (lambda m, x: x + torch.as_tensor(m.plain, device=x.device), [12], []),
    "new_tensor": (lambda m, x: x + x.new_tensor([1, 2, 3]), [12], []),
    "numpy": (lambda m, x: x + torch.as_tensor(np.ones(3, np.float32), device=x.device), [12], []),
    "host index": (lambda m, x: x[:, torch.tensor([0, 2])], [16], []),
    "list index": (lambda m, x: x[:, [0, 2]], [16], []),
    "nested list": (lambda m, x: x[:, [[0], [2]]], [16], []),
    "list of indices": (lambda m, x: x[:, [x.argmin() - 3, 2]], [16], [8]),
    "host mask": (lambda m, x: x[torch.tensor([True, False])], [2], []),
    "assignment": (lambda m, x: assign(x, 0, torch.ones(3)), [12], []),
    "item": (lambda m, x: x * x.sum().item(), [], [4]),
    "bool": (lambda m, x: x if (x > 0).any() else -x, [], [1]),
    "int and float": (lambda m, x: x * int(x.argmax()) * float(x.max()), [], [8, 4]),
    "as a size": (lambda m, x: x[: x.argmax()], [], [8]),
    "cpu": (lambda m, x: x.cpu(), [], [24]),
    "to cpu": (lambda m, x: x.to("cpu"), [], [24]),
    "only off the cpu": (lambda m, x: x if x.device.type == "cpu" or x.is_cpu else x.cpu(), [], [24]),
    "tolist": (lambda m, x: x * x.tolist()[0][0], [], [24]),
    "repr": (lambda m, x: x * ("5." in repr(x)), [], [24]),
    "format": (lambda m, x: x * len(f"{x.sum():.2f}"), [], [4]),
    "nonzero": (lambda m, x: x.nonzero(), [], [8]),
    "where": (lambda m, x: torch.where(x > 0)[0], [], [8]),
    "boolean indexing": (lambda m, x: x[x > 0], [], [8]),
    "boolean assignment": (lambda m, x: assign(x, x > 0, x.new_zeros(4)), [], [8]),
    "masked_select": (lambda m, x: x.masked_select(x > 0), [], [8]),
    "unique": (lambda m, x: x.unique(), [], [8]),
    "equal": (lambda m, x: x * torch.equal(x, x + 1), [], [1]),
    "normal": (lambda m, x: torch.normal(x, x * 0) + torch.normal(0, x * 0) + torch.normal(x, 0), [], [8, 8]),
    "filled by a tensor": (lambda m, x: x.masked_fill(x > 0, x.min()).masked_fill(x > 0, 1), [], [8]),
    "index_fill": (lambda m, x: x.index_fill_(1, x.argmax(1), x.min()), [], [8]),
    "linspace": (lambda m, x: torch.linspace(x.min(), 9, 3, device=x.device), [], [8]),
    "histc": (lambda m, x: x.histc(3) + x.histc(3, -9, 9), [], [8]),
    "sorter": (lambda m, x: torch.searchsorted(x, x, sorter=x.argsort()) + torch.searchsorted(x, x), [], [8]),
    "isin": (lambda m, x: torch.isin(x, x.repeat(9, 1)) & torch.isin(x, x[0]), [], [8]),
    "svd": (lambda m, x: torch.linalg.svd(x)[1], [], [8]),
    "round trip": (lambda m, x: torch.from_numpy(x.cpu().numpy()).to(x.device), [24], [24]),
    "list of scalars": (lambda m, x: torch.tensor([x.min(), x.max()], device=x.device), [8], [4, 4]),
    "inference mode": (in_inference_mode, [12], [4]),
}


@pytest.mark.parametrize(("step", "uploads", "syncs"), CASES.values(), ids=CASES)
def test_counts_each_event_and_computes_as_the_cpu(step, uploads, syncs):
    model = Does(step)
    for gpu in GPUS:
        real = nbutils.audit_placement(model, {"x": X}, gpu)
        assert (len(real.uploads), len(real.syncs)) == (len(uploads), len(syncs))
    report = run(model)
    assert ([e.nbytes for e in report.uploads], [e.nbytes for e in report.syncs]) == (uploads, syncs)
    assert report.ok == bool(report) == (not uploads and not syncs) and all(e.cure for e in report.events)
    assert {event.file for event in report.events} <= {__file__} and not report.cpu_branches
    with torch.no_grad():
        assert type(report.output) is torch.Tensor and torch.equal(report.output, model(X))


@pytest.mark.parametrize("case", ["clean", "to", "copy_", "tensor", "new_tensor", "host index", "list index"])
def test_uploads_to_a_device_that_torch_knows(case, monkeypatch):
    """The meta device takes the path of a real one. It has no values, so it cannot show syncs."""
    monkeypatch.setattr(audit, "torch_device", lambda name="auto": torch.device("meta"))
    monkeypatch.setattr(audit, "synchronize", lambda device: None)
    step, uploads, _ = CASES[case]
    model = Does(step)
    report = nbutils.audit_placement(model, {"x": X})
    assert [event.nbytes for event in report.uploads] == uploads
    assert not report.stand_in and "on meta" in repr(report) and model.weight.is_cpu


def test_the_report_groups_by_line_and_names_the_module():
    def chatty(m, x):
        x = x + torch.ones(3).to(x.device)
        return x if x.sum() < 1e9 else -x

    line = inspect.getsourcelines(chatty)[1] + 1
    report = nbutils.audit_placement(nn.Sequential(Does(chatty), Does(chatty)), {"input": X}, "cpu")
    assert [(e.location, e.module) for e in report.uploads] == [(f"{__file__}:{line}", name) for name in "01"]
    text = repr(report).splitlines()
    assert "2 uploads (24 B) and 2 syncs" in text[0] and "stand-in" in text[0]
    assert len(text) == 4 and f"test_audit.py:{line}" in text[2] and "torch.ones(3).to" in text[2]
    assert "x.sum() &lt; 1e9" in report._repr_html_()
    plt.switch_backend("agg")
    report.plot()
    assert [bar.get_width() for bar in plt.gca().patches] == [2, 2]
    plt.close()


def test_work_done_once_does_not_count_or_stay():
    def caching(m, x):
        if not m.tables:
            m.tables["ones"] = m.made = torch.ones(3).to(x.device)
        return x + m.tables["ones"]

    model = Does(caching)
    model.tables = {}
    assert run(model).events == []
    assert model.tables == {} and not hasattr(model, "made")


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was(fails):
    def meddle(m, x):
        m.weight.mul_(2), m.buffer.add_(1), m.plain.add_(1), torch.rand(1)
        m.norm(x), m.eval()
        if fails:
            raise KeyError("from the model")
        return x

    def state():
        accelerator = torch.accelerator.current_accelerator(), torch.accelerator.is_available()
        tensors = [*model.state_dict().values(), model.plain, x, torch.get_rng_state()]
        identities = [id(weight) for weight in model.parameters()]
        values = [(type(tensor), tensor.device, tensor.tolist()) for tensor in tensors]
        modes = torch.overrides._get_current_function_mode_stack(), torch._C._len_torch_dispatch_stack()
        named = hasattr(torch, "privateuseone")
        return accelerator, nbutils.torch_device(), identities, values, model.training, modes, named

    model, x = Does(meddle), X.clone()
    model.norm, model.lock = nn.BatchNorm1d(3), threading.Lock()
    model.register_forward_pre_hook(
        lambda m, args, kwargs: kwargs["x"].add_(1) is None or None, with_kwargs=True
    )
    pending = (model.weight**2).sum()
    before = state()
    if fails:
        with pytest.raises(KeyError, match="from the model"):
            run(model, x)
    else:
        run(model, x)
    assert state() == before
    pending.backward()  # autograd refuses this if the weight was written to
    assert model.weight.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda m, x: x + m.plain, RuntimeError, r"host tensor of shape \(3,\).* is Does\.plain"),
        (lambda m, x: m.plain[x.argmax(1)], RuntimeError, "indexed by a device tensor"),
        (lambda m, x: x.numpy(), TypeError, r"call \.cpu\(\) first"),
    ],
)
def test_what_an_accelerator_refuses_is_refused(step, error, message):
    with pytest.raises(error, match=message):
        run(Does(step))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: torch.fft.fft(x if x.device.type == "cpu" else x.half()).real,
        lambda m, x: torch.rand(3, device=x.device, generator=torch.Generator(x.device).manual_seed(0)),
    ],
)
def test_code_that_the_stand_in_cannot_run_is_announced(step):
    report = run(Does(lambda m, x: step(m, x) + torch.ones(3).to(x.device)))
    assert len(report.events) == 1 and "its code for the CPU" in repr(report)
    assert torch.equal(report.output, step(None, X) + 1)


def test_a_refusal_names_its_line_and_the_line_that_made_the_host_tensor():
    def step(m, x):
        state = torch.zeros(1, 3)
        return m.lstm(x, (state, state * 2))

    model, line = Does(step), step.__code__.co_firstlineno
    model.lstm = nn.LSTM(3, 3)
    with pytest.raises(RuntimeError, match=rf"^test_audit.py:{line + 2} .*made at test_audit.py:{line + 1} "):
        run(model)


def test_an_explicit_wait_is_a_sync(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    (sync,) = run(Does(lambda m, x: torch.cuda.synchronize())).events
    assert (sync.kind, sync.operation, sync.file) == ("sync", "synchronize", __file__)


def test_code_written_for_cuda_is_counted():
    def step(m, x):
        return x + m.plain.pin_memory().cuda() + m.plain.to("cuda") + m.plain.to(x.get_device())

    assert [event.nbytes for event in run(Does(step)).uploads] == [12, 12, 12]


def test_hooks_keep_working_and_what_they_keep_is_usable():
    model, kept = Does(lambda m, x: (m.inner(x), m.features["last"])[1]), []
    model.inner, model.features = nn.Tanh(), (features := {})
    model.inner.register_forward_hook(lambda m, args, y: features.update(last=y) or kept.append(y))
    assert torch.equal(run(model).output, X.tanh()) and features == {}
    assert np.array_equal(kept[0].numpy(), X.tanh()) and torch.equal(kept[0] + X, X.tanh() + X)


def test_one_tensor_given_twice_stays_one():
    class Same(nn.Module):
        def forward(self, x, y):
            return x is y

    assert nbutils.audit_placement(Same(), {"x": X, "y": X}, "cpu").output


SEQUENCE = torch.linspace(-1, 1, 48).reshape(2, 3, 8)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: nn.LSTM(8, 4), {"input": SEQUENCE}),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), {"src": SEQUENCE}),
        (
            lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout()).train(),
            {"input": SEQUENCE},
        ),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), {"input": SEQUENCE}),
        (lambda: torch.compile(nn.Linear(8, 8)), {"input": nn.Parameter(SEQUENCE)}),
        (llama, {"input_ids": torch.tensor([[1, 2, 3]])}),
    ],
)
def test_library_modules_compute_as_the_cpu(build, inputs):
    model = build()
    with torch.inference_mode():
        actual = nbutils.audit_placement(model, inputs, "cpu").output
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = copy.deepcopy(model)(**inputs)
    torch.testing.assert_close(actual[0], expected[0])


def test_a_transformers_sync_is_traced_to_its_file():
    ids = torch.tensor([[1, 2, 3]])
    inputs = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    (sync,) = nbutils.audit_placement(llama(), inputs, "cpu").syncs
    assert sync.short_location.startswith("masking_utils.py:") and "all(" in sync.source


@pytest.mark.parametrize(
    ("model", "inputs", "device", "error", "message"),
    [
        (len, {}, None, TypeError, "torch.nn.Module"),
        (nn.ReLU(), X, None, TypeError, "got a Tensor"),
        (nn.ReLU(), {"x": X}, None, TypeError, "do not fit.*ReLU takes input"),
        (nn.ReLU(), {"input": X}, "gpu", ValueError, "available devices"),
        (nn.LazyLinear(1), {"input": X}, None, ValueError, "run it once first"),
        (nn.Linear(3, 1, device="meta"), {"input": X}, None, ValueError, "weight is on the meta device"),
    ],
)
def test_bad_input(model, inputs, device, error, message):
    with pytest.raises(error, match=message):
        nbutils.audit_placement(model, inputs, device)
