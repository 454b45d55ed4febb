"""What counts as a step, what counts as a finding, and how often."""

import os

import pytest

from tests.audit.script.scripts import BODY, at, found, loop
from tests.devices import GPUS


def test_findings_are_ranked_with_their_lines_rates_and_cures(audit):
    logging = """
    if step == 0: print(loss.tolist())
    if step % 10 == 0: print([weight.cpu() for weight in list(model.parameters()) * 3])
    torch.cuda.synchronize()
    total = loss.item() + loss.item()
    """
    forward = "return self.layers[0](x) + torch.arange(8).to(x.device)"
    script = loop(logging, "torch.ones(3).cuda().sum().item()", forward)
    report = audit(script)
    assert found(report) == [
        ("sync", at(script, "total ="), 2),
        ("sync", at(script, "synchronize"), 1),
        ("upload", at(script, "arange"), 1),
        ("sync", at(script, "% 10"), 3),
    ]
    assert [finding.phase for finding in report.findings] == ["other", "other", "forward", "other"]
    assert report.findings[-1].rate == "3 per step (30 in every 10th step)"
    assert (report.steps, report.stopped, report.ok, bool(report)) == (30, True, False, False)
    assert ("on cuda:0" if GPUS else 'the stand-in for "cuda"') in repr(report)
    assert "register_buffer" in report._repr_html_()
    assert all(f"{one.location}  {one.source[:20]}" in repr(report) for one in report.findings)


LOADER = "batches = torch.utils.data.DataLoader(data, 4, shuffle=True, pin_memory=True, num_workers={})"
GENERATED = "batches = ((torch.randn(4, 8), torch.randint(8, (4,))) for _ in range(99))"
CLEAN = {
    "slices": {},
    "a loader": {"before": LOADER.format(0)},
    "a loader's worker": {"before": LOADER.format(int(os.name != "nt"))},  # it has no main guard
    "generated": {"before": GENERATED},
    "one batch": {"before": "batches = [(X[:4], Y[:4])] * 99"},
    "lists": {"body": "x, y = torch.tensor(x.tolist(), device=device), torch.tensor(y.tolist())" + BODY},
    "labels after the call": {
        "body": BODY.replace("x, y = x.to(device), y.to(device)", "x = x.cuda()").replace(
            "x), y)", "x), y.cuda())"
        )
    },
    "moved by the model": {
        "body": BODY.replace("x.to(device)", "x"),
        "forward": "return self.layers[0](x.cuda())",
    },
    "on the device": {
        "before": "X, Y = X.cuda(), Y.cuda()",
        "body": "i = torch.randint(400, (4,))\nx, y = X[i], Y[i]" + BODY,
    },
    "a thread": {
        "before": "from concurrent.futures import ThreadPoolExecutor\n"
        "batches = ThreadPoolExecutor(1).map(lambda batch: [t.cuda() for t in batch], batches)"
    },
    "logging on the device": {"logging": "if step % 10 == 9: kept = loss.detach().exp()"},
    "sequences first": {
        "body": "x, y = X[:12].view(3, 4, 8).cuda(), Y[:12].cuda()"
        + BODY.replace("model(x)", "model(x).flatten(0, 1)")
    },
    "a schedule": {"logging": "optimizer.param_groups[0]['lr'] *= 0.9"},
}


@pytest.mark.parametrize("parts", CLEAN.values(), ids=CLEAN)
def test_moving_the_batch_is_no_finding(audit, parts):
    report = audit(loop(**parts), steps=21)
    assert report.ok and not report.findings and "train.py:" not in repr(report)


@pytest.mark.parametrize("before", ["", LOADER.format(0)], ids=["slices", "a loader"])
def test_other_uploads_beside_the_batch_are_findings(audit, before):
    body = """
    x = x.to(device) + torch.randn(x.shape).to(device)
    logits = model(x)
    loss = F.cross_entropy(logits, y.to(device), weight=torch.ones(8).to(device))
    (loss + logits[torch.arange(4), y.to(device)].sum()).backward()
    optimizer.step()
    """
    report = audit(script := loop(before=before, body=body), steps=3)
    lines = (at(script, text) for text in ("randn(x.shape)", "weight=", "arange(4)"))
    assert set(found(report)) == {("upload", line, 1) for line in lines}


def test_noise_for_a_generator_is_a_finding_and_the_rest_of_an_epoch_is_unseen(audit):
    script = loop(before=LOADER.format(0), body="model(torch.randn(4, 8).cuda())" + BODY)
    report = audit(script, steps=3)
    assert found(report) == [("upload", at(script, "randn(4, 8)"), 1)] and "100 batches" in report.unseen[0]


def test_what_follows_the_loop_is_not_a_step(audit):
    after = "print(loss.tolist()), torch.save(model.state_dict(), 'last.pt'), model(X.cuda()).sum().item()"
    script = loop("loss.item()", "batches = list(batches)[:3]", after=after)
    report = audit(script)
    assert found(report) == [("sync", at(script, "loss.item()"), 1)]
    assert (report.steps, report.stopped) == (2, False) and "after the last step" in report.not_counted[1]


def test_accumulation_is_one_step(audit):
    body = "loss = model(x.cuda()).sum()\nloss.backward(), loss.item()\nif step % 4 == 3: optimizer.step()"
    assert found(audit(script := loop(body=body), steps=5)) == [("sync", at(script, "loss.item()"), 4)]


def test_two_optimizers_make_one_step(audit):
    before = """
    critic = nn.Linear(8, 1).cuda()
    class Twice(torch.optim.Adam):
        def step(self): super().step()
    torch.optim.Adam(critic.parameters())
    other = Twice(critic.parameters())
    """
    body = BODY + "critic(x).sum().backward()\nother.step()\nif step == 0: loss.cpu()\nloss.item()"
    assert found(audit(script := loop(before=before, body=body), steps=5)) == [
        ("sync", at(script, ".item"), 1)
    ]


def test_weights_without_a_module(audit):
    script = """
    import torch
    w = torch.zeros(3, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)
    while True:
        (loss := w.sum()).backward()
        optimizer.step()
        loss.item()
    """
    assert found(audit(script, steps=4)) == [("sync", at(script, ".item"), 1)]


def test_calls_before_the_training_are_set_up(audit):
    before = "encoder = nn.Linear(8, 8).cuda()\n[encoder(x.cuda()).cpu() for x in X.split(9)]"
    report = audit(script := loop("loss.item()", before), steps=5)
    assert found(report) == [("sync", at(script, ".item"), 1)] and report.step == "AdamW.step"


def test_without_an_optimizer_the_model_that_is_called_most_marks_the_steps(audit):
    script = """
    import torch
    encoder, denoiser = torch.nn.Embedding(9, 8).to("hpu"), torch.nn.Linear(8, 8).to("hpu")
    x = sum(encoder(torch.tensor([n, n]).to("hpu")) for n in range(2))
    while True:
        x = denoiser(x).detach() + torch.randn(x.shape).to("hpu")
        if x.isnan().any(): break
    """
    report = audit(script, steps=6)
    assert found(report) == [("sync", at(script, "isnan"), 1), ("upload", at(script, "randn"), 1)]
    assert (report.step, report.steps) == ("Linear", 6)


RECOMPILING = {
    "the batch size of x": (
        "model(x)",
        {
            "before": "batches = [*zip(X[:14].split(4), Y[:14].split(4))] * 9",
            "body": "x = x.cuda().relu()" + BODY,
        },
    ),
    "depends on values": ("x[x > 0]", {"forward": "return self.layers[0](x) + x[x > 0].exp().sum()"}),
    "a Python number": ("roll", {"forward": "return self.layers[0](x).roll(step, 1)"}),
    "a sequence": (
        "layer(x)",
        {
            "forward": "for layer in self.layers: x = layer(x) if random.random() < 0.6 else x\n"
            "return self.layers[0](x)"
        },
    ),
    "grows": (
        "cat(",
        {
            "before": "kept = torch.zeros(1).cuda()",
            "logging": "kept = torch.cat([kept, loss.detach()[None]])",
        },
    ),
}


@pytest.mark.parametrize("cause", RECOMPILING)
def test_each_cause_of_recompiling_is_one_finding(audit, cause):
    line, parts = RECOMPILING[cause]
    report = audit(script := loop(**parts), steps=12)
    # On a GPU, the optimizer's kernels also change with the layers that have gradients.
    first, *others = [f for f in report.findings if f.kind == "recompilation" and f.phase != "optimizer"]
    assert cause in first.detail and all(other.detail == first.detail for other in others)
    assert first.location == at(script, line) or cause == "a sequence"


def test_an_evaluation_with_its_own_batch_size_does_not_recompile_the_training(audit):
    logging = "if step % 5 == 4:\n    with torch.no_grad(): model(X[:7].cuda().relu())"
    assert audit(loop(logging, body="x = x.cuda().relu()" + BODY), steps=16).ok
