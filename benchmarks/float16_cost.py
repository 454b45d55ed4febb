"""check_float16 and find_overflow against one plain float32 step of a Sana transformer, in turns.

Usage: python benchmarks/float16_cost.py FOLDER. random_sana.py writes a full-size FOLDER.
Each run is a new process that reads the model, compiles it and runs one step. Two narrow transformers,
one with ten times the layers of the other, show how each way grows.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nbutils
import numpy as np
from memory import watch_memory

ROUNDS = 5
TOKENS = 300
WAYS = ("plain", "check", "failing check", "scan")


def inputs_for(config: dict[str, Any]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    latent = (1, config["in_channels"], config["sample_size"], config["sample_size"])
    return {
        "hidden_states": rng.standard_normal(latent, np.float32),
        "encoder_hidden_states": rng.standard_normal((1, TOKENS, config["caption_channels"]), np.float32),
        "encoder_attention_mask": (np.arange(TOKENS) < 20).astype(np.int64)[None],
        "timestep": np.ones(1, np.float32),
        **({"guidance": np.full(1, 0.45, np.float32)} if config["guidance_embeds"] else {}),
    }


def one_step(way: str, folder: Path) -> dict[str, float]:
    inputs, model = (
        inputs_for(json.loads((folder / "config.json").read_text())),
        folder / "openvino_model.xml",
    )
    run: Any = {"plain": nbutils.compile_model, "scan": nbutils.find_overflow}.get(way, nbutils.check_float16)
    if way == "failing check":  # the first layer overflows, and later faults are looked for in all the others
        inputs["hidden_states"] *= 1e5
    start = time.process_time()  # imports are not timed
    with watch_memory() as usage:
        if way == "plain":
            run(model, "CPU", {"CPU": nbutils.FLOAT32})(inputs)
        else:
            run(model, inputs)
    return asdict(usage) | {"cpu": time.process_time() - start}


def write_narrow(folder: Path, layers: int) -> Path:
    import openvino as ov
    import torch
    from diffusers import SanaTransformer2DModel

    heads = {"num_attention_heads": 4, "num_cross_attention_heads": 4, "cross_attention_head_dim": 32}
    module = SanaTransformer2DModel(num_layers=layers, cross_attention_dim=128, caption_channels=64, **heads)
    module.save_config(folder)
    example = {name: torch.from_numpy(array) for name, array in inputs_for(module.config).items()}

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(
            self, hidden_states: Any, encoder_hidden_states: Any, encoder_attention_mask: Any, timestep: Any
        ) -> Any:
            mask = {"encoder_attention_mask": encoder_attention_mask}
            return self.module(hidden_states, encoder_hidden_states, timestep, **mask, return_dict=False)

    ov.save_model(ov.convert_model(Positional().eval(), example_input=example), folder / "openvino_model.xml")
    return folder


def race(folders: list[Path]) -> dict[tuple[str, Path], list[dict[str, float]]]:
    runs: dict[tuple[str, Path], list[dict[str, float]]] = {(w, f): [] for f in folders for w in WAYS}
    for way, folder in [*runs] * ROUNDS:
        runs[way, folder].append(json.loads(subprocess.check_output([sys.executable, __file__, way, folder])))
    return runs


def ratio(ours: list[dict[str, float]], theirs: list[dict[str, float]], figure: str) -> str:
    ratios = [a[figure] / b[figure] for a, b in zip(ours, theirs, strict=True)]
    base = statistics.median(run[figure] for run in theirs)
    return f"{figure} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) of {base:.3g}"


def main(source: str) -> None:
    full = nbutils.convert_sana(source) / "transformer"
    runs = race([full])
    for way in WAYS[1:]:
        figures = (ratio(runs[way, full], runs["plain", full], f) for f in ("seconds", "resident", "private"))
        print(f"{way} / plain:", "; ".join(figures), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (write_narrow(Path(scratch, str(layers)), layers) for layers in (6, 60))
        runs = race([few, many])
    for way in WAYS:
        print(f"{way}, ten times the layers:", ratio(runs[way, many], runs[way, few], "cpu"))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(one_step(sys.argv[1], Path(sys.argv[2]))))
    else:
        main(sys.argv[1])
