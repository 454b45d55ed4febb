"""Reads and upgrades the folders that an earlier release of the converter wrote."""

import re
import warnings
from dataclasses import replace

from nbutils.checkpoint.format import KEY, without_quantization
from nbutils.checkpoint.layers import CONVERTED
from nbutils.checkpoint.plan import Plan, find_layers
from nbutils.checkpoint.source import Checkpoint
from nbutils.kernels.int8.scheme import Scheme

_FLOAT_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")


def plan_upgrade(checkpoint: Checkpoint, scheme: Scheme) -> Plan | None:
    """None for a quantized checkpoint that needs no upgrade, or that we did not write.

    Commit c6fc63d stored a float tensor for each expert. `load_quantized` reads that as it is, but
    transformers 5.15 and later do not, so converting it again stacks the experts and changes no value.
    """
    config, tensors = checkpoint.folder.config, checkpoint.tensors
    is_ours = config[KEY].get("run_compressed") is False
    if not (is_ours and any(_FLOAT_EXPERT.fullmatch(tensor.name) for tensor in tensors)):
        return None
    layers = find_layers(without_quantization(config), tensors)
    source = checkpoint.with_stacks(layers.stacked)
    unchanged = {tensor.name: CONVERTED for tensor in source.tensors}
    plan = Plan(source, scheme, replace(layers, renamed={}), unchanged, {(): config[KEY]})
    return plan if layers.stacked else None


def is_float_copy(checkpoint: Checkpoint) -> bool:
    """Releases up to bb0447a copied a model with no `Linear` layer, such as GPT-2, and loaded that."""
    folder = checkpoint.folder
    layers = find_layers(folder.config, checkpoint.tensors)
    if is_copy := layers.linear.keys() <= layers.matrices.keys():
        warnings.warn(f"{folder.name} is not quantized, so it is loaded as floats", stacklevel=2)
    return is_copy
