import copy
import inspect
import random
import threading

import diffusers
import nbutils
import numpy as np
import peft
import pytest
import torch
import transformers
from diffusers.training_utils import EMAModel
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.pytorch.training import BATCH, IDS, llama, network, state_of

DEVICE = torch.device("cpu")  # as a script picks it on a machine with no accelerator


def audit(model, run, inputs=BATCH):
    report = nbutils.audit_placement(model, inputs, "cpu", run=run)
    assert not report.cpu_branches
    return report


def loss_of(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def found(report):
    return [(row.operation, row.phase, row.count) for row in report.rows]


def test_generate_gives_a_few_rows_however_many_tokens():
    model, options = llama().eval(), {"input_ids": IDS[:1], "do_sample": False}
    reports = [
        nbutils.audit_placement(model.generate, options | {"max_new_tokens": n, "min_new_tokens": n}, "cpu")
        for n in (10, 100)
    ]
    line = inspect.currentframe().f_lineno - 3
    short, long = reports
    assert len(long.rows) == len(short.rows) < 12 and "in one call of generate" in long.finding
    assert long.rows[0].count >= 99 and sum(row.count for row in long.rows) == len(long.events)
    stopping = next(
        row for row in long.rows if row.kind == "sync" and row.phase == "other" and row.count > 98
    )
    assert "generation" in stopping.file and stopping.user_location == f"{__file__}:{line}"
    assert torch.equal(long.output, model.generate(**options, max_new_tokens=100, min_new_tokens=100))


def test_each_event_has_its_phase_its_lines_and_a_cure():
    model = network()
    optimizer = torch.optim.Adafactor(model.parameters())
    model[0].register_forward_hook(lambda module, args, y: y if y.isfinite().all() else None)
    model[0].weight.register_hook(lambda gradient: gradient * (gradient.norm().item() > 0))

    def step(model, batch):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), model[0].weight.detach().cpu()

    report, first = audit(model, step), inspect.getsourcelines(step)[1]
    rows = {(row.operation, row.phase): row for row in report.rows}
    phases = "forward", "backward", "optimizer", "other"
    assert set(rows) == {("download", "other"), *(("item", phase) for phase in phases)}
    assert len({row.cure for row in rows.values()}) == 5 and not report.unseen
    reading = rows["item", "optimizer"]
    assert reading.file.endswith("_adafactor.py") and reading.count == len(list(model.parameters()))
    assert (reading.user_line, reading.user_source) == (first + 3, "optimizer.step()")
    assert rows["item", "other"].location == rows["item", "other"].user_location == f"{__file__}:{first + 5}"
    assert "gradient.norm()" in rows["item", "backward"].source and rows["item", "forward"].module == "0"
    assert all(row.cure in repr(report) for row in report.rows)


def test_a_sync_in_torchs_own_backward_names_its_node():
    (_, backward) = audit(network(), lambda m, b: (y := m(b["x"]))[y > 0].sum().backward()).events
    assert (backward.phase, backward.module, backward.file) == ("backward", "IndexBackward0", __file__)


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, 0.9),
}


def training(build, steps):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = network().eval()
    weights, total = list(model.parameters()), torch.zeros(())
    optimizer, average = build(weights), copy.deepcopy(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def step(model, batch):
        model.train()
        optimizer.zero_grad()
        loss = loss_of(model, batch) * (1 + random.random() + np.random.rand())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 0.1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        total.add_(loss.detach())
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), weights, strict=True):
                kept.lerp_(weight, 0.1)
        return loss.detach()

    for _ in range(steps):
        step(model, BATCH)
    return model.eval(), step, lambda: state_of(model, average, optimizer, scheduler, scaler, total)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("instrument", ["placement", "shapes", "an exception"])
def test_training_goes_on_as_if_there_had_been_no_audit(build, steps, instrument):
    model, step, state = training(build, steps)
    step(model, BATCH), step(model, BATCH)
    expected = state()
    model, step, state = training(build, steps)
    before = state()
    if instrument == "placement":
        report = audit(model, step)
        # The scaler asks whether the gradients overflowed, unless a fused kernel does.
        assert found(report) == [("item", "optimizer", 1)] * (build is not OPTIMIZERS["fused"])
    elif instrument == "shapes":
        nbutils.audit_shapes(model, [BATCH] * 3, run=step)
    else:
        with pytest.raises(ZeroDivisionError):
            audit(model, lambda model, batch: (step(model, batch), 1 / 0))
    assert state() == before
    step(model, BATCH), step(model, BATCH)
    assert state() == expected


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_optimizer_really_steps_during_the_audit(build):
    def prepare():
        torch.manual_seed(0)
        model = network().eval()
        optimizer = build(model.parameters())

        def step(model, batch):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            return model[0].weight.detach().clone()

        step(model, BATCH)
        return model, step

    report, (model, step) = audit(*prepare()), prepare()
    assert not report.events and not report.unseen
    torch.testing.assert_close(report.output, [step(model, BATCH) for _ in range(2)][1])


@pytest.mark.parametrize("instrument", [audit, lambda m, run: nbutils.audit_shapes(m, [BATCH] * 2, run=run)])
def test_a_live_loss_and_gathered_gradients_survive(instrument):
    model = network().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of(model, BATCH).backward()
    gradient, pending = model[0].weight.grad.clone(), loss_of(model, BATCH)
    before, seen = state_of(model), []

    def meddle(model, _):
        optimizer.step()
        seen.append(model[0].weight.grad.mul_(2).tolist())
        model[3].requires_grad_(False).double()

    instrument(model, meddle)
    assert seen[-1] == (4 * gradient).tolist() and state_of(model) == before and model[3].bias.requires_grad
    pending.backward()
    assert torch.equal(model[0].weight.grad, 2 * gradient)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("by_input", [False, True])
def test_a_checkpointed_layer_is_seen_again_in_backward_under_autocast(reentrant, by_input):
    class Checkpointed(nn.Linear):
        def block(self, x):
            x = x + torch.tensor([1.0, 2, 3, 4], device=x.device)
            return super().forward(x * len(x.tolist())).square()

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    def step(model, x):
        model.zero_grad()
        with torch.autocast(x.device.type if by_input else "cpu", torch.bfloat16):
            y = model(x)
        y.sum().backward()
        return y.dtype, model.weight.grad

    model, x = Checkpointed(4, 3), BATCH["x"].clone().requires_grad_()
    report = audit(model, step, x)
    assert sorted(found(report)) == [(o, p, 1) for o in ("copy", "download") for p in ("backward", "forward")]
    assert x.grad is None and report.output[0] == torch.bfloat16
    assert torch.equal(report.output[1], step(model, x)[1])


@pytest.mark.parametrize("lora", [False, True])
def test_the_training_step_of_a_trainer(lora, tmp_path):
    model = llama()
    model.gradient_checkpointing_enable()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, bf16=True))
    trainer.create_optimizer_and_scheduler(10)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": IDS}

    def step(model, inputs):
        loss = trainer.training_step(model, inputs)
        trainer.accelerator.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        model.zero_grad()
        return loss.item()

    before = state_of(model, trainer.optimizer, trainer.lr_scheduler)
    report = audit(model, step, inputs)
    assert state_of(model, trainer.optimizer, trainer.lr_scheduler) == before
    assert ("item", "other", 1) in found(report) and "download" not in [row.operation for row in report.rows]
    (assumed,) = report.unseen
    assert "variable that holds the CPU" in assumed and "trainer.py" in assumed
    forward, whole = (nbutils.audit_shapes(model, [inputs], run=run) for run in (None, trainer.training_step))
    assert whole.new_per_batch > forward.new_per_batch
    assert not hasattr(trainer, "current_gradient_accumulation_steps")
    trainer.current_gradient_accumulation_steps = 1
    assert report.output == pytest.approx([step(model, inputs) for _ in range(2)][1], rel=1e-2)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_variable_that_holds_the_cpu_means_the_device_and_the_word_means_the_host(device):
    def step(model, batch):
        x = batch["x"].to(device) + torch.zeros(4, device=device)
        y = model.to(device)(x + torch.ones(4).to(device))
        y.sum().backward()
        on_host = y.detach().to(
            "cpu",
        )
        return y.to(torch.device("cpu")), y.to(on_host.device), model[0].weight.grad.device.type

    report = audit(network(), step)
    assert [event.operation for event in report.events] == ["copy", "download", "download", "download"]
    assert report.output[2] != "cpu"


def test_the_word_cpu_counts_only_for_the_call_that_it_is_in():
    def step(model, batch):
        pair = batch["x"].to("cpu"), batch["x"].to(DEVICE)
        return [
            x.device.type == "cpu" for x in (*pair, pair[1].to("cpu").to(DEVICE), torch.ones(1, device="cpu"))
        ]

    assert audit(network(), step).output == [True, False, False, True]


def test_what_run_closes_over_is_taken_along_and_given_back():
    model, critic, loss = network(), network(), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    optimizer, seen = torch.optim.AdamW(critic.parameters()), torch.zeros(3)

    def step(model, batch):
        loss(model(batch["x"]) + critic(batch["x"]), batch["y"]).backward()
        optimizer.step()
        seen.index_add_(0, batch["y"], torch.ones_like(batch["y"]).float())
        return seen.sum().item()

    before = state_of(model, critic, optimizer, seen)
    report = audit(model, step)
    assert found(report) == [("item", "other", 1)] and "closes over" in report.unseen[0]
    assert state_of(model, critic, optimizer, seen) == before
    with pytest.raises(RuntimeError, match="mixes a device tensor with a host tensor"):
        audit(model, lambda model, batch: model(batch["x"]) + torch.ones(3))


BOTH = {"placement": audit, "shapes": lambda model, run: nbutils.audit_shapes(model, [BATCH] * 3, run=run)}


@pytest.mark.parametrize("instrument", BOTH.values(), ids=BOTH)
@pytest.mark.parametrize("foreach", [False, True])
def test_averages_of_the_weights_are_restored(instrument, foreach):
    model = network()
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    by_name = copy.deepcopy(model.state_dict())
    ema, latest = EMAModel(model.parameters(), foreach=foreach), torch.zeros(3)

    def step(model, batch):
        loss_of(model, batch).backward()
        optimizer.step()
        ema.step(model.parameters())
        for name, value in model.state_dict().items():
            by_name[name] = 0.9 * by_name[name] + 0.1 * value
        latest.set_(torch.ones(5))
        for kept, new in zip(average.parameters(), model.parameters(), strict=True):
            kept.data = 0.9 * kept.data + 0.1 * new.data

    def state():
        return (
            state_of(model, average, latest, *ema.shadow_params, *by_name.values()),
            ema.optimization_step,
            ema.cur_decay_value,
        )

    before = state()
    assert instrument(model, step).ok or instrument is not audit
    assert state() == before and {type(weight) for weight in average.parameters()} == {nn.Parameter}
    step(model, BATCH)
    assert all(now != then for now, then in zip(state(), before, strict=True))


@pytest.mark.parametrize("kind", ["DDIMScheduler", "EulerDiscreteScheduler", "LCMScheduler"])
def test_a_scheduler_has_the_same_syncs_wherever_it_was_set_up(kind):
    scheduler = getattr(diffusers, kind)()

    def sample(model, x):
        for t in scheduler.timesteps:
            x = scheduler.step(model(scheduler.scale_model_input(x, t)), t, x).prev_sample

    def syncs(run):
        return [event.location for event in audit(nn.Linear(4, 4), run, BATCH["x"]).syncs]

    scheduler.set_timesteps(4, device=DEVICE)
    timesteps, before = scheduler.timesteps, syncs(sample)
    inside = syncs(lambda m, x: (scheduler.set_timesteps(4, device=x.device), sample(m, x)))
    assert before and before == inside[kind == "EulerDiscreteScheduler" :]  # which downloads its sigmas
    assert scheduler.timesteps is timesteps and not getattr(scheduler, "step_index", None)


def test_the_gradient_of_a_product_is_a_sync():
    report = audit(network(), lambda m, b: m(b["x"]).prod().backward() or b["x"].prod())
    assert found(report) == [("prod", "other", 1)]


@torch.library.custom_op("tests::hidden", mutates_args=())
def hidden(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


def in_a_thread(model, batch):
    thread = threading.Thread(target=model(batch["x"]).sum().item)
    thread.start(), thread.join()


def with_an_idle_scaler(model, batch):
    torch.amp.GradScaler(enabled=False).step(torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize(
    ("run", "missed"),
    [
        (lambda model, batch: None, "called none of its modules"),
        (lambda model, batch: loss_of(model, batch).backward(), "an optimizer's step"),
        (lambda model, batch: model(batch["x"]).is_cuda, "only on CUDA, at test_whole_calls.py"),
        (lambda model, batch: hidden(model(batch["x"])), "the operations inside tests::hidden"),
        (lambda model, batch: model(batch["x"]).detach().to_sparse(), "sparse tensors"),
        (lambda model, batch: model(batch["x"]) * BATCH["y"][0].item(), "from before the audit"),
        (in_a_thread, "other threads"),
        (with_an_idle_scaler, "the gradient scaler"),
    ],
)
def test_it_says_what_it_could_not_see(run, missed):
    report = audit(network(), run)
    assert any(line.startswith("Not seen") and missed in line for line in repr(report).splitlines())


def test_a_batch_keeps_its_kind():
    inputs = transformers.BatchEncoding(BATCH)
    assert not audit(network(), lambda model, batch: model(batch.to(DEVICE).x), inputs).events
    assert not audit(network(), lambda model, batch: model(batch[0]), list(BATCH.values())).events


def test_bad_input():
    with pytest.raises(TypeError, match="run must be a function"):
        nbutils.audit_placement(network(), BATCH, run="step")
    with pytest.raises(TypeError, match="pass the module and run="):
        nbutils.audit_placement(torch.optim.SGD(network().parameters()).step, BATCH)
