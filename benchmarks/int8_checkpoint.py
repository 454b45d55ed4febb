"""`nbutils int8 --no-check`: against optimum-cli, and on checkpoints of up to ten times the size.

Usage: python benchmarks/int8_checkpoint.py [versus] [scaling] [sana]. Linux only; it needs 12 GB of disk.
int4_quality.py measures the check and the calibration.
"""

import dataclasses
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from nbutils.checkpoint.source import Checkpoint, read_checkpoint
from nbutils.models.folder import open_model
from nbutils.models.kinds import TRANSFORMERS
from nbutils.models.save import files_to_copy
from nbutils.store.tensor_files import Writer, read_blocks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5
OURS = ["-m", "nbutils", "int8", "--no-check"]


def original() -> Checkpoint:
    return read_checkpoint(open_model(MODEL, "This benchmark", TRANSFORMERS))


def whole_process(arguments: Sequence[str | Path], target: Path) -> tuple[float, float]:
    """Wall seconds and peak resident megabytes of `python ARGUMENTS TARGET`."""
    shutil.rmtree(target, ignore_errors=True)
    start = time.perf_counter()
    # The child's peak includes this process's size, so this one imports little.
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *arguments, target], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(f"{arguments} failed")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def in_turns(commands: dict[str, list[str | Path]], work: Path) -> dict[str, list[tuple[float, float]]]:
    _warm_up, *rounds = (
        {name: whole_process(command, work / "out") for name, command in commands.items()}
        for _ in range(ROUNDS + 1)
    )
    results = {name: [one[name] for one in rounds] for name in commands}
    for name, runs in results.items():
        seconds, megabytes = zip(*runs, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(
            f"{name:26} {statistics.median(seconds):6.2f} s ({spread}) {max(megabytes):6.0f} MB", flush=True
        )
    return results


def versus(work: Path) -> None:
    print("optimum-cli also traces the model and builds an OpenVINO graph.")
    optimum = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--weight-format", "int8"]
    source = ["-m", str(original().folder.path), "--task", "text-generation-with-past"]
    results = in_turns({"nbutils int8": [*OURS, MODEL], "optimum-cli": [*optimum, *source]}, work)
    ratios = [theirs[0] / ours[0] for ours, theirs in zip(*results.values(), strict=True)]
    print(f"Times faster: {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")


def synthesize(folder: Path, times: int, shards: int) -> None:
    """SmolLM2 with its layers repeated until it is `times` as large."""
    source = original()
    depth = source.folder.config["num_hidden_layers"]
    layers = [tensor for tensor in source.tensors if ".layers." in tensor.name]
    tensors = [tensor for tensor in source.tensors if tensor not in layers]
    total, per_layer = sum(t.nbytes for t in source.tensors), sum(t.nbytes for t in layers) / depth
    new_depth = depth + round((times - 1) * total / per_layer)
    for index in range(new_depth):
        for t in (t for t in layers if f".layers.{index % depth}." in t.name):
            tensors.append(dataclasses.replace(t, name=re.sub(r"\d+", str(index), t.name, count=1)))

    folder.mkdir()
    files_to_copy(source.folder, ())  # downloads the tokenizer
    for file in source.folder.path.glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps({**source.folder.config, "num_hidden_layers": new_depth}))
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    for i, name in enumerate(names):
        with (folder / name).open("wb") as writing:
            writer = Writer(writing, tensors[i::shards])
            for tensor in tensors[i::shards]:
                for block in read_blocks(tensor):
                    writer.append(tensor.name, block)
    if shards > 1:
        weight_map = {tensor.name: names[i % shards] for i, tensor in enumerate(tensors)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def scaling(work: Path) -> None:
    commands: dict[str, list[str | Path]] = {"imports only": ["-c", "import nbutils.checkpoint.convert"]}
    for times, shards in ((1, 1), (5, 1), (10, 1), (10, 20)):
        folder = work / f"{times}-{shards}"
        synthesize(folder, times, shards)
        commands[f"{times}× the size, {shards} shards"] = [*OURS, folder]
    os.sync()
    results = in_turns(commands, work)
    imports = max(megabytes for _, megabytes in results.pop("imports only"))
    peak = max(megabytes for runs in results.values() for _, megabytes in runs)
    largest = max(tensor.nbytes for tensor in original().tensors) / 1e6
    print(f"Peak above the imports: {(peak - imports) / largest:.2f}× the largest tensor ({largest:.0f} MB)")
    one, five, ten, _ = (statistics.median(seconds for seconds, _ in runs) for runs in results.values())
    print(
        f"Seconds per added size: {(five - one) / 4:.2f} from 1× to 5×, {(ten - five) / 5:.2f} from 5× to 10×"
    )


def sana(work: Path) -> None:
    """Sana-Sprint 0.6B's shapes, with random weights. One run each."""
    subprocess.run([sys.executable, Path(__file__).with_name("random_sana.py"), work / "sana"], check=True)
    for name, command in {"Without the check": OURS, "With the check": OURS[:-1]}.items():
        seconds, megabytes = whole_process([*command, work / "sana"], work / "out")
        print(f"{name}: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)
    for part in ("text_encoder", "transformer", "vae"):
        sizes = (
            sum(file.stat().st_size for file in (work / side / part).iterdir()) for side in ("sana", "out")
        )
        print("{}: {:.0f} MB to {:.0f} MB".format(part, *(size / 1e6 for size in sizes)))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["versus", "scaling", "sana"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"versus": versus, "scaling": scaling, "sana": sana}[part](Path(scratch))
