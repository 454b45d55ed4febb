"""What the audits cost: against a plain step of swin-tiny, and as the number of batches grows.

Usage: python benchmarks/audits.py. The weights are random, which does not change the time.
"""

import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nbutils
import torch
import transformers
from nbutils.report import byte_size, text_table
from timing import in_turns, ratio, restart_with_huge_pages

SHAPE_BATCHES = 3


def training_step(model: torch.nn.Module) -> Callable[[Any, Any], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> float:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def against_plain(size: int) -> tuple[str, ...]:
    model = transformers.SwinForImageClassification(transformers.SwinConfig())
    batch = {"pixel_values": torch.randn(size, 3, 224, 224), "labels": torch.zeros(size).long()}
    step = training_step(model)
    runs: dict[str, Callable[[], object]] = {
        "step": partial(step, model, batch),
        "placement": partial(nbutils.audit_placement, model, batch, "cpu", run=step),
        "shapes": partial(nbutils.audit_shapes, model, [batch] * SHAPE_BATCHES, run=step),
        "forward": partial(torch.no_grad()(model), **batch),
        "forward's placement": partial(nbutils.audit_placement, model, batch, "cpu"),
    }
    times = in_turns(runs, rounds=9)
    return (
        *(str(size), f"{statistics.median(times['step']):.2f} s", ratio(times["placement"], times["step"])),
        ratio([taken / SHAPE_BATCHES for taken in times["shapes"]], times["step"]),
        ratio(times["forward's placement"], times["forward"]),
    )


def texts(count: int) -> Iterator[dict[str, torch.Tensor]]:
    """Nearly every batch has a shape of its own, which is the worst case."""
    dice = random.Random(0)
    for _ in range(count):
        ids = torch.ones(dice.randint(1, 32), dice.randint(2, 100)).long()
        yield {"input_ids": ids, "labels": ids}


def growth(instrument: str, count: int) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes))
    step = training_step(model)

    def epoch(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]) -> None:
        for batch in batches:
            step(model, batch)

    runs: dict[str, Callable[[int], object]] = {
        "plain steps": lambda count: epoch(model, list(texts(count))),
        "audit_shapes": lambda count: nbutils.audit_shapes(model, texts(count), run=step),
        "audit_placement": lambda count: nbutils.audit_placement(model, list(texts(count)), "cpu", run=epoch),
    }
    runs[instrument](3)  # for the imports
    with nbutils.measure("cpu") as cost:
        runs[instrument](count)
    print(cost.seconds, cost.peak_bytes)


def in_a_new_process(instrument: str, count: int) -> list[float]:
    return list(
        map(float, subprocess.check_output([sys.executable, __file__, instrument, str(count)]).split())
    )


def main() -> None:
    heading = (
        "pictures",
        "plain step",
        "audit_placement ÷ it",
        "audit_shapes ÷ it, a batch",
        "forward alone",
    )
    print(text_table([heading, against_plain(1), against_plain(8)]), flush=True)
    rows = [("small Llama", "100 batches", "1,000 batches", "time, ×", "memory, ×")]
    for instrument in ("plain steps", "audit_shapes", "audit_placement"):
        few, many = (in_a_new_process(instrument, count) for count in (100, 1000))
        costs = [f"{seconds:.1f} s, {byte_size(peak)}" for seconds, peak in (few, many)]
        rows.append((instrument, costs[0], costs[1], f"{many[0] / few[0]:.1f}", f"{many[1] / few[1]:.1f}"))
    print(text_table(rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        growth(sys.argv[1], int(sys.argv[2]))
    else:
        restart_with_huge_pages()
        main()
