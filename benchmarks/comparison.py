"""What `measure` adds to a training step, how well it reads a known peak, and how loading results scales.

Usage: python benchmarks/comparison.py. It downloads dinov2-small.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nbutils
import peft
import torch
import transformers
from nbutils.pytorch.measuring import measure_reserve
from nbutils.results.load import load_results
from timing import in_turns, ratio

STORED = Path(__file__).parents[1] / "notebooks" / "method_results" / "final"
CPU = torch.device("cpu")


def training_step() -> Callable[[], None]:
    model = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small")
    config = peft.LoraConfig(target_modules=["query", "value"], modules_to_save=["classifier"])
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    pixels, labels = torch.randn(32, 3, 42, 42), torch.randint(2, (32,))

    def step() -> None:
        model(pixel_values=pixels, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def overhead() -> None:
    step = training_step()

    def measured() -> None:
        with nbutils.measure(CPU):
            step()

    times = in_turns({"plain": step, "plain again": step, "measured": measured}, rounds=101)
    for name in ("measured", "plain again"):
        print(f"One step, {name} ÷ plain: {ratio(times[name], times['plain'])}")

    def ten_steps() -> None:
        for _ in range(10):
            step()

    def as_in_a_sweep() -> None:
        with measure_reserve(CPU, []), nbutils.measure(CPU):
            ten_steps()

    times = in_turns({"plain": ten_steps, "sweep": as_in_a_sweep}, rounds=15)
    print(f"Ten steps, measured inside a sweep ÷ plain: {ratio(times['sweep'], times['plain'])}")


def accuracy() -> None:
    for pieces in (1, 200, 4000):
        peaks = []
        for _ in range(21):
            larger = [torch.ones(100_000_000 // pieces) for _ in range(pieces)]
            pin = torch.ones(20_000)  # on top of the heap, so that what is freed stays resident
            del larger
            with nbutils.measure(CPU) as cost:
                _ = len([torch.ones(50_000_000 // pieces) for _ in range(pieces)])
            peaks.append((cost.peak_bytes or 0) / 1e6)
            del pin
        print(f"200 MB in {pieces} tensors, after 400 MB: reads {min(peaks):.0f} to {max(peaks):.0f} MB")


def loading() -> None:
    record = json.loads(min(STORED.iterdir()).read_bytes())
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(count):
                record["run_info"]["train_config"]["seed"] = seed
                Path(folder, f"{seed}.json").write_text(json.dumps(record))
            start = time.perf_counter()
            rows = len(load_results(folder))
            seconds = time.perf_counter() - start
        print(f"Loading {rows} files: {seconds:.2f} s, {seconds / rows * 1e3:.2f} ms each")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    overhead()
    accuracy()
    loading()
