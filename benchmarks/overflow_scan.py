"""find_overflow against one plain float32 step of a Sana transformer at its own size, in turns.

Usage: python benchmarks/overflow_scan.py FOLDER. random_sana.py writes a full-size FOLDER.
Each run is a new process that reads the model, compiles it and runs one step.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import nbutils
import numpy as np
from memory import Usage, watch_memory

PAIRS = 7
TOKENS = 300


def one_step(way: str, folder: Path) -> Usage:
    config, rng = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    latent = (1, config["in_channels"], config["sample_size"], config["sample_size"])
    inputs = {
        "hidden_states": rng.standard_normal(latent, np.float32),
        "encoder_hidden_states": rng.standard_normal((1, TOKENS, config["caption_channels"]), np.float32),
        "encoder_attention_mask": (np.arange(TOKENS) < 20).astype(np.int64)[None],
        "timestep": np.ones(1, np.float32),
        **({"guidance": np.full(1, 0.45, np.float32)} if config["guidance_embeds"] else {}),
    }
    compile_model, find_overflow = nbutils.compile_model, nbutils.find_overflow  # imports are not timed
    with watch_memory() as usage:
        if way == "scan":
            find_overflow(folder / "openvino_model.xml", inputs)
        else:
            compile_model(folder / "openvino_model.xml", "CPU", {"CPU": nbutils.FLOAT32})(inputs)
    return usage


def main(source: str) -> None:
    folder = nbutils.convert_sana(source) / "transformer"
    runs: dict[str, list[Usage]] = {"plain": [], "scan": []}
    for way in [*runs] * PAIRS:
        runs[way].append(
            Usage(**json.loads(subprocess.check_output([sys.executable, __file__, way, folder])))
        )
        print(f"{way:5}", runs[way][-1], flush=True)
    for figure in ("seconds", "resident", "private"):
        ratios = [
            getattr(scan, figure) / getattr(plain, figure) for plain, scan in zip(*runs.values(), strict=True)
        ]
        print(
            f"{figure}, scan/plain: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(asdict(one_step(sys.argv[1], Path(sys.argv[2])))))
    else:
        main(sys.argv[1])
