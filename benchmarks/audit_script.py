"""What `nbutils audit` costs: a step against the same script's plain step, and memory as the steps grow.

Usage: python benchmarks/audit_script.py. This file is also the script that is audited. Weights are random.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbutils
import psutil
import torch
import transformers
from nbutils.report import byte_size, text_table
from timing import ratio

Batch = dict[str, torch.Tensor]


def swin(images: int) -> tuple[Any, Callable[[], Batch]]:
    batch = {"pixel_values": torch.randn(images, 3, 224, 224), "labels": torch.zeros(images).long()}
    return transformers.SwinForImageClassification(transformers.SwinConfig()), lambda: batch


def llama(width: int, layers: int, rows: int, lengths: range) -> tuple[Any, Callable[[], Batch]]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=4 * width, num_attention_heads=4, use_cache=False, **sizes)

    def batch() -> Batch:
        return dict.fromkeys(("input_ids", "labels"), torch.ones(rows, random.choice(lengths)).long())

    return transformers.LlamaForCausalLM(config), batch


MODELS = {
    "swin-tiny, 8 images": lambda: swin(8),
    "swin-tiny, 1 image": lambda: swin(1),
    "Llama, 4 layers of 256, 512 tokens": lambda: llama(256, 4, 4, range(128, 129)),
    "Llama, 1 layer of 16, 32 tokens": lambda: llama(16, 1, 2, range(8, 24)),
}


def train(name: str, device: str, steps: str, log: str) -> None:
    model, next_batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5)
    with open(log, "w") as file:
        for _ in range(int(steps) + 1):
            start = time.perf_counter()
            loss = model(**{key: value.to(device) for key, value in next_batch().items()}).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            print(time.perf_counter() - start, psutil.Process().memory_info().rss, file=file, flush=True)


def run(name: str, steps: int, audited: bool) -> list[list[float]]:
    """The seconds and the bytes of each step after the first."""
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        if audited:
            nbutils.audit_script(__file__, [name, "hpu", str(steps), str(log)], steps=steps)
        else:
            subprocess.check_call([sys.executable, __file__, name, "cpu", str(steps), str(log)])
        return [list(map(float, line.split())) for line in log.read_text().splitlines()[1:]]


def main() -> None:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    rows = [("model", "plain step", "audited ÷ plain (quartiles)")]
    for name in MODELS:
        plain, audited = ([seconds for seconds, _ in run(name, 9, audited)] for audited in (False, True))
        rows.append((name, f"{statistics.median(plain) * 1e3:.0f} ms", ratio(audited, plain)))
    print(text_table(rows), flush=True)
    for label, audit in (("plain", False), ("audited", True)):
        sizes = [size for _, size in run(name, 2000, audit)]
        print(f"{name}, {label}: {byte_size(sizes[199])} at step 200, {byte_size(sizes[-1])} at step 2,000")


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
