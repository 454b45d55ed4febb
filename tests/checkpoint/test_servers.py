"""The config against the rules by which vLLM 0.36 and SGLang 1.0 choose a layer's scheme, restated here."""

import json
import re

import nbutils
import pytest
from safetensors import safe_open

from tests.checkpoint.models import IDS, edit_tensors, saved, sensitive

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
ATTENTION = ("self_attn.qkv_proj", "self_attn.o_proj")
DENSE = (*ATTENTION, "mlp.gate_up_proj", "mlp.down_proj")


def matches(name, patterns):
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in patterns)


def parts(name):
    stem, _, last = name.rpartition(".")
    return [f"{stem}.{part}" for part in FUSED.get(last, ())]


def bits_of(name, config):
    """None for floats. SGLang's Llama does not know which layers make up a fused one, and vLLM does."""
    ignored = {matches(one, config["ignore"]) for one in (name, *parts(name))}
    assert len(ignored) == 1, f"both refuse {name}, as only some of its parts are ignored"
    if ignored.pop():
        return None
    groups = config["config_groups"].values()
    found = [[g for g in groups if matches(one, g["targets"])] for one in (name, *parts(name))]
    assert len(found[0]) == 1, f"SGLang refuses {name}, which is neither ignored nor a target"
    assert all(one == found[0] for one in found), f"the parts of {name} differ"
    assert found[0][0]["format"] == "pack-quantized", "vLLM asserts on int-quantized without activations"
    return found[0][0]["weights"]["num_bits"]


def read(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert not config.get("sparsity_config", {}).get("targets")
    return config, safe_open(folder / "model.safetensors", "pt").keys()


def test_a_llama_with_mixed_bits_and_a_float_layer(tmp_path, target):
    sensitive("untied llama", source := tmp_path / "source")
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(source, lambda tensors: tensors.update({name: tensors[name].double()}))
    options = {"bits": 4, "calibration": False, "inputs": {"input_ids": IDS}}
    plain = nbutils.convert_checkpoint(source, tmp_path / "plain", **options, plain_rounding=True).quality
    report = nbutils.convert_checkpoint(source, target, **options, tolerance=plain.kl_divergence / 4)
    config, found = read(target)[0], set()
    for layer in [f"model.layers.{n}.{layer}" for n in (0, 1) for layer in DENSE] + ["lm_head"]:
        found.add(bits := bits_of(layer, config))
        assert {report.layer_bits.get(f"{one}.weight") for one in parts(layer) or [layer]} == {bits}
    assert found == {4, 8, None}

    earlier = [r"re:(\w+\.)?layers\.\d+\.self_attn\.[qkv]_proj$"]
    config = {"ignore": [], "config_groups": {"group_0": {"targets": earlier}}}
    with pytest.raises(AssertionError, match="SGLang refuses"):
        bits_of("model.layers.0.self_attn.qkv_proj", config)


@pytest.mark.parametrize(
    ("kind", "block", "names", "router"),
    [
        ("qwen3-moe", "mlp", ("gate_proj", "up_proj", "down_proj"), "gate"),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"), "gate"),
        ("granite-moe", "block_sparse_moe", ("gate_proj", "up_proj", "down_proj"), "router.layer"),
    ],
)
def test_experts(kind, block, names, router, tmp_path, target):
    """vLLM asks for the first expert by its stored names, and SGLang always by those of Qwen."""
    saved(kind, tmp_path / "source")
    nbutils.convert_checkpoint(tmp_path / "source", target, check=False)
    (config, keys), layer = read(target), "model.layers.1"
    experts = [f"{block}.experts.0.{name}" for name in (*names, "gate_proj", "up_proj", "down_proj")]
    assert {bits_of(f"{layer}.{name}", config) for name in (*ATTENTION, *experts)} == {8}
    assert {f"{layer}.{block}.experts.1.{name}.weight_packed" for name in names} <= {*keys}
    assert f"{layer}.{block}.{router}.weight" in keys
    assert kind != "qwen3-moe" or bits_of(f"{layer}.mlp.gate", config) is None
