"""Quantizes a model's linear layers to symmetric int4 in groups of 64 with another tool, and measures it.

int4_quality.py runs this in an environment of its own, as the tools pin other libraries than we do:
python int4_peers.py TOOL MODEL CALIBRATION.txt PROSE.txt FOLDER. The tool "saved" only measures FOLDER.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

WINDOWS, LENGTH, GROUP = 32, 256, 64


def llm_compressor(model: Any, tokenizer: Any, windows: Any) -> Any:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    data = {"input_ids": windows.tolist(), "attention_mask": windows.new_ones(windows.shape).tolist()}
    return oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(data),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=LENGTH,
        num_calibration_samples=WINDOWS,
    )


def auto_round(model: Any, tokenizer: Any, windows: Any) -> Any:
    from auto_round import AutoRound

    data = {"dataset": list(windows.split(1)), "nsamples": WINDOWS, "seqlen": LENGTH}
    return AutoRound(model, tokenizer, bits=4, group_size=GROUP, sym=True, **data).quantize()[0]


def nncf(model: Any, _tokenizer: Any, windows: Any) -> Any:
    """With AWQ and scale estimation. Its PyTorch back end has no GPTQ."""
    import nncf

    return nncf.compress_weights(
        model.float(),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=GROUP,
        backup_mode=nncf.BackupMode.NONE,  # for the embeddings and the head
        dataset=nncf.Dataset([{"input_ids": window, "use_cache": False} for window in windows.split(1)]),
        subset_size=WINDOWS,
        awq=True,
        scale_estimation=True,
    )


def main(tool: str, name: str, calibration: str, prose: str, folder: str) -> None:
    start = time.perf_counter()
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    load = transformers.AutoModelForCausalLM.from_pretrained

    def windows_of(path: str) -> torch.Tensor:
        ids = tokenizer(Path(path).read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
        return ids.unfold(0, LENGTH, LENGTH)[:WINDOWS]

    if tool != "saved":
        quantize = {"llm-compressor": llm_compressor, "AutoRound": auto_round, "NNCF": nncf}[tool]
        model = quantize(load(name), tokenizer, windows_of(calibration))
    seconds, kilobytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if tool == "llm-compressor":  # its model in memory cannot change its dtype
        model.save_pretrained(folder, save_compressed=True)
    if tool in ("saved", "llm-compressor"):
        model = load(folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))

    pair, divergences = (load(name, dtype=torch.float32), torch.nn.Module.float(model)), []
    with torch.no_grad():
        for window in windows_of(prose).split(1):
            log_p, log_q = (one(input_ids=window, use_cache=False).logits.log_softmax(2) for one in pair)
            divergences.append((log_p.exp() * (log_p - log_q)).sum(2).mean().item())
    print(json.dumps([sum(divergences) / len(divergences), seconds, kilobytes * 1024 / 1e6]))


if __name__ == "__main__":
    main(*sys.argv[1:])
