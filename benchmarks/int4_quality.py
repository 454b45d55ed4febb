"""Calibrated int4 against llm-compressor, AutoRound and NNCF, and what calibration and the check cost.

Usage: python benchmarks/int4_quality.py PROSE.txt PEERS_PYTHON
    [versus] [larger] [check] [memory] [embeddings]
PROSE.txt is English text that no tool was tuned on. PEERS_PYTHON is the interpreter of another environment,
with `pip install llmcompressor auto-round nncf`. Linux only; it takes an hour, and needs 12 GB of disk.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbutils
from int8_checkpoint import MODEL, original, synthesize, whole_process

CALIBRATION = Path(nbutils.__file__).parent / "checkpoint" / "texts" / "calibration.txt"
PEERS = ("llm-compressor", "NNCF", "AutoRound")
CONVERT = ["-m", "nbutils", "int8"]
# No layer may get more bits than the peers' have. The check still runs, and counts.
ALL_INT4 = [*CONVERT, "--bits", "4", "--group-size", "64", "--tolerance", "inf"]
TOKENIZER = "google-bert/bert-base-uncased"  # any whose ids fit the embedding
# TinyLlama's shape, with 22 layers for 1.1 billion weights.
RANDOM_LLAMA = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=1, num_attention_heads=32,
    num_key_value_heads=4, vocab_size=32000,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
state = model.state_dict()
for key in [key for key in state if ".layers.0." in key]:
    for index in range(1, int(sys.argv[2])):
        state[key.replace(".0.", f".{index}.")] = state[key].roll(index, 0)
model.config.num_hidden_layers = int(sys.argv[2])
model.save_pretrained(sys.argv[3], state_dict=state)
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[3])
"""


def measure(tool: str, model: str, folder: Path) -> list[float]:
    """The KL divergence, and the tool's seconds and megabytes up to the point where it would save."""
    script = Path(__file__).with_name("int4_peers.py")
    command: list[str | Path] = [PEERS_PYTHON, script, tool, model, CALIBRATION, PROSE, folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder.parent, check=False)
    if done.returncode:
        raise RuntimeError(f"{tool} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(model: str, peers: tuple[str, ...], work: Path) -> None:
    def show(name: str, *figures: float) -> None:
        kl, seconds, megabytes = figures
        ratios = ", ".join(f"{x / base:.2f}×" for x, base in zip(figures, ours, strict=True))
        print(f"{name:18} KL {kl:.4f} {seconds:6.0f} s {megabytes:6.0f} MB ({ratios})", flush=True)

    def convert(*options: str) -> tuple[float, ...]:
        cost = whole_process([*ALL_INT4, *options, model], work / "ours")
        return measure("saved", model, work / "ours")[0], *cost

    print(model)
    plain = convert("--plain-rounding", "--no-check")  # it downloads the model, too
    show("nbutils", *(ours := convert()))
    show("without the check", *convert("--no-check"))
    show("plain rounding", *plain)
    for tool in peers:
        show(tool, *measure(tool, model, work / tool))


def embeddings(work: Path) -> None:
    import torch
    import transformers

    gpt2, minilm = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
    paragraphs = [line for line in PROSE.read_text(encoding="utf-8").splitlines() if line.strip()][:64]
    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm)
    batch = tokenizer(paragraphs, padding=True, truncation=True, return_tensors="pt")

    @torch.no_grad()
    def embed(model: torch.nn.Module) -> torch.Tensor:
        return (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)

    for plain in (True, False):
        options: dict[str, Any] = {"bits": 4, "embeddings": True, "plain_rounding": plain}
        first, second = (
            nbutils.convert_checkpoint(name, work / f"{index}-{plain}", **options)
            for index, name in enumerate((gpt2, minilm))
        )
        kl = nbutils.check_quantized(gpt2, first.target, PROSE).kl_divergence
        models = nbutils.load_quantized(second.target), transformers.AutoModel.from_pretrained(minilm)
        cosine = torch.cosine_similarity(*map(embed, models))
        print(f"{options}\n  GPT-2: KL {kl:.3f} at {first.bits_per_weight:.2f} bits per weight")
        print(
            f"  MiniLM: cosine {cosine.mean():.4f}, least {cosine.min():.4f}, at {second.bits_per_weight:.2f}"
        )


def show_cost(name: str, arguments: list[str | Path], work: Path) -> float:
    seconds, megabytes = whole_process(arguments, work / "out")
    print(f"{name:34} {seconds:7.1f} s {megabytes:6.0f} MB", flush=True)
    return megabytes


def check(work: Path) -> None:
    synthesize(work / "deep", 3, 1)
    imports = "import nbutils.checkpoint.convert, nbutils.checkpoint.quality"
    show_cost("Imports only", ["-c", imports], work)
    show_cost("int8, not checked", [*CONVERT, "--no-check", original().folder.path], work)
    show_cost("int8", [*CONVERT, original().folder.path], work)
    show_cost(
        "int8, three times the size", [*CONVERT, "--plain-rounding", "--tolerance=inf", work / "deep"], work
    )


def memory(work: Path) -> None:
    print("Random weights, so only time and memory mean anything.")
    for depth in (22, 66):
        whole_process(["-c", RANDOM_LLAMA, TOKENIZER, str(depth)], work / "llama")
        size = sum(file.stat().st_size for file in (work / "llama").glob("*.safetensors")) / 1e6
        peak = show_cost(f"Llama of {size:,.0f} MB, {depth} layers", [*ALL_INT4, work / "llama"], work)
        print(f"  {peak / size:.2f}× its bfloat16 size")


if __name__ == "__main__":
    PROSE, PEERS_PYTHON = (Path(argument).absolute() for argument in sys.argv[1:3])
    parts = {
        "versus": lambda work: compare(MODEL, PEERS, work),
        "larger": lambda work: compare(MODEL.replace("135M", "360M"), PEERS[:1], work),
        "check": check,
        "memory": memory,
        "embeddings": embeddings,  # last, as a child's peak includes this process's size
    }
    for part in (part for part in parts if part in (sys.argv[3:] or parts)):
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
