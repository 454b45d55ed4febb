"""Whole models: `load_quantized` against floats and other int8 runtimes, each in its own process, in turns.

Usage: python benchmarks/int8_model.py [small] [large] [experts]. Linux only; large needs 20 GB of memory.
A peer that is missing is skipped: pip install torchao optimum-quanto gguf, and put llama-bench on the PATH.
Build that for your CPU: a packaged one, such as conda-forge's, may lack AVX and take twice as long.
"""

import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_cpp_peer
import nbutils
import torch
import transformers
from nbutils.pytorch.memory import in_use, reserved_after_emptying_cache
from nbutils.report import text_table
from timing import ratio
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_key_value_heads": 4,
}
EXPERTS = {"hidden_size": 1024, "num_hidden_layers": 20, "num_attention_heads": 16, "vocab_size": 32000}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
PROMPT, TOKENS, ROUNDS = 128, 32, 9
CPU = torch.device("cpu")
OURS: dict[str, tuple[dict[str, Any], torch.dtype | None]] = {
    "ours": ({}, None),
    "ours, embeddings": ({"embeddings": True}, None),
    "ours, embeddings, float32": ({"embeddings": True}, torch.float32),
    "ours, embeddings, compiled": ({"embeddings": True}, None),
    "ours, embeddings, int4": ({"embeddings": True, "bits": 4, "plain_rounding": True}, None),
}
_model: Any = None  # each contestant's process holds one


def loader(name: str, folder: Path) -> Any:
    """Imports come first, so that they are not counted as the model's memory."""
    if name in OURS:
        load_quantized = nbutils.load_quantized
        return lambda: load_quantized(folder, device="cpu", dtype=OURS[name][1], compile="compiled" in name)
    if name == "OpenVINO int8":
        from optimum.intel import OVModelForCausalLM

        return lambda: OVModelForCausalLM.from_pretrained(folder, device="CPU", ov_config={"CACHE_DIR": ""})
    options = {"dtype": torch.float32 if name == "float32" else torch.bfloat16}
    if name == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        options["quantization_config"] = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    if name == "optimum-quanto":
        import optimum.quanto  # noqa: F401

        options["quantization_config"] = transformers.QuantoConfig("int8")
    return lambda: AutoModelForCausalLM.from_pretrained(folder, **options)


def generating(prompt: int, tokens: int) -> float:
    ids, start = torch.arange(100, 100 + prompt)[None], time.perf_counter()
    _model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    return time.perf_counter() - start


def load(name: str, folder: Path) -> str:
    global _model
    transformers.logging.set_verbosity_error()
    make, _class = loader(name, folder), transformers.LlamaForCausalLM
    resident = in_use(CPU)[0]
    assert resident.peak, "this needs Linux's counter of peak memory"
    resident.reset_peak()
    before = resident.now()
    _model = make()
    if name in OURS:
        peak, held = (resident.peak() - before) / 1e6, _model.get_memory_footprint() / 1e6
        print(f"{name}: holds {held:.0f} MB, and loading peaked at {peak / held:.2f}× that", flush=True)
    if name in ("torchao", "optimum-quanto"):  # what they leave alone would keep the whole float file mapped
        for weight in (w for w in _model.parameters() if type(w.data) is torch.Tensor):
            weight.data = weight.data.clone()
    first = generating(4, 2)  # a mapped file is resident only once it is read
    if "compiled" in name:
        print(f"{name}: the first answer took {first:.0f} s", flush=True)
    gc.collect()
    grown = (reserved_after_emptying_cache(CPU).now() - before) / 1e6  # the peers have freed their floats
    generating(PROMPT, 1)
    return f"{grown:.0f}"


def perplexity(passages: torch.Tensor) -> str:
    with torch.no_grad():
        logits = (
            _model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, :-1] for ids in passages
        )
        losses = [
            torch.nn.functional.cross_entropy(found.float(), ids[0, 1:])
            for found, ids in zip(logits, passages, strict=True)
        ]
    return f"{torch.stack(losses).mean().exp():.2f}"


def one_round() -> tuple[float, float]:
    """Seconds to the first token, and for each later one."""
    return generating(PROMPT, 1), (generating(1, TOKENS + 1) - generating(1, 1)) / TOKENS


def race(source: Path, passages: torch.Tensor, work: Path, is_dense: bool = True) -> None:
    """The other quantizers leave experts as floats, and our OpenVINO and llama.cpp files are for Llama."""
    folders = dict.fromkeys(
        ("bfloat16", "float32", *(("torchao", "optimum-quanto") if is_dense else ())), source
    )
    for index, (name, (options, _)) in enumerate(OURS.items()):
        folders[name] = nbutils.convert_checkpoint(source, work / str(index), check=False, **options).target
    if is_dense:
        folders["OpenVINO int8"] = nbutils.export_model(
            source, "text-generation-with-past", weight_format="int8"
        )
    pools, facts = {}, {}
    for name, folder in folders.items():
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            facts[name] = pool.submit(load, name, folder).result(), pool.submit(perplexity, passages).result()
            pools[name] = pool
        except ImportError as error:
            print(f"Skipped {name}: {error}")
    gguf = llama_cpp_peer.write(source, work / "q8_0.gguf") if is_dense else None
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in pools}
    for _ in range(ROUNDS):
        for name, pool in pools.items():
            time.sleep(0.3)  # the last contestant's threads spin for a while
            times[name].append(pool.submit(one_round).result())
        if gguf:
            first, each, memory = llama_cpp_peer.run(gguf, PROMPT, TOKENS)
            times.setdefault("llama.cpp Q8_0", []).append((first, each))
            facts["llama.cpp Q8_0"] = f"{memory:.0f}", ""
    table = [("", "MB", "Perplexity", "First token, s", "Tokens a second", "× bfloat16's (quartiles)")]
    for name, taken in times.items():
        firsts, later = zip(*taken, strict=True)
        speed = ratio([each for _, each in times["bfloat16"]], list(later))
        table.append(
            (
                name,
                *facts[name],
                f"{statistics.median(firsts):.2f}",
                f"{1 / statistics.median(later):.1f}",
                speed,
            )
        )
    print(text_table(table), end="\n\n", flush=True)
    for name in [name for name in times if "compiled" in name]:
        for other in filter(times.get, (name.removesuffix(", compiled"), "OpenVINO int8", "llama.cpp Q8_0")):
            speed = ratio(*([each for _, each in times[one]] for one in (other, name)))
            print(f"{name}, against {other}: {speed}", flush=True)
    for pool in pools.values():
        pool.shutdown()


def main(size: str, work: Path) -> None:
    source = nbutils.fetch_model(MODEL)
    manual = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())
    ids = AutoTokenizer.from_pretrained(source)(manual[:30_000], return_tensors="pt").input_ids
    if size == "small":
        return race(source, ids[0, : 8 * 512].reshape(8, 1, 512), work)
    torch.manual_seed(0)
    is_dense = size == "large"
    config = transformers.LlamaConfig(**TINY_LLAMA) if is_dense else transformers.Qwen3MoeConfig(**EXPERTS)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(work / "model")
    return race(work / "model", ids[None, :, :256] % config.vocab_size, work, is_dense)


if __name__ == "__main__":
    for size in sys.argv[1:] or ("small", "large", "experts"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NBUTILS_CACHE_DIR"] = folder  # for OpenVINO's export
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"  # so that compiling starts cold
            main(size, Path(folder))
