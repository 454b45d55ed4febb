"""Upgrades folders that an earlier release of the converter wrote.

Commit c6fc63d stored a tensor for each expert. `load_quantized` reads that as it is, but transformers 5.15
and later do not, so converting such a folder again stacks the experts and changes no value.
"""

import re
from dataclasses import replace

from nbutils.checkpoint.format import KEY, without_quantization
from nbutils.checkpoint.layers import CONVERTED
from nbutils.checkpoint.plan import Plan, find_layers
from nbutils.checkpoint.source import Checkpoint
from nbutils.kernels.int8.scheme import Scheme

_SEPARATE_EXPERT = re.compile(r"\.experts\.\d+\.")


def plan_upgrade(checkpoint: Checkpoint, scheme: Scheme) -> Plan | None:
    """None for a quantized checkpoint that needs no upgrade, or that we did not write."""
    config, tensors = checkpoint.folder.config, checkpoint.tensors
    is_ours = config[KEY].get("run_compressed") is False
    if not (is_ours and any(_SEPARATE_EXPERT.search(tensor.name) for tensor in tensors)):
        return None
    layers = find_layers(without_quantization(config), tensors)
    unchanged = {tensor.name: CONVERTED for tensor in tensors}
    return Plan(scheme, replace(layers, renamed={}), unchanged, {(): config[KEY]}) if layers.stacked else None
