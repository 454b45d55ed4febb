"""Times llama.cpp on a Llama's weights as Q8_0. The file has no tokenizer, and serves for timing only."""

import json
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from safetensors import safe_open


def write(source: Path, target: Path) -> Path | None:
    if not (find_spec("gguf") and shutil.which("llama-bench")):
        print("Skipped llama.cpp: it needs the gguf package and llama-bench")
        return None
    import gguf

    config, file = json.loads((source / "config.json").read_text()), gguf.GGUFWriter(target, "llama")
    file.add_tokenizer_model("none")
    for add, key in {
        file.add_vocab_size: "vocab_size",
        file.add_context_length: "max_position_embeddings",
        file.add_embedding_length: "hidden_size",
        file.add_feed_forward_length: "intermediate_size",
        file.add_block_count: "num_hidden_layers",
        file.add_head_count: "num_attention_heads",
        file.add_head_count_kv: "num_key_value_heads",
        file.add_layer_norm_rms_eps: "rms_norm_eps",
    }.items():
        add(config[key])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(source / "model.safetensors", "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            floats = stored.get_tensor(key).float().numpy()
            kind = gguf.GGMLQuantizationType["Q8_0" if floats.ndim == 2 else "F32"]
            file.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(floats, kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return target


def run(model: Path, prompt: int, tokens: int) -> tuple[float, float, float]:
    """Seconds for the prompt and for each token, and the whole process's peak megabytes."""
    options = {"-m": model, "-p": prompt, "-n": tokens, "-t": torch.get_num_threads(), "-r": 1, "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in options.items() for word in pair)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        first, later = (result["avg_ns"] / 1e9 for result in json.load(process.stdout))
    return first, later / tokens, peak / 1e6
