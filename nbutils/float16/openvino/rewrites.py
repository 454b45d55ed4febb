"""Applies the GPU plugin's graph optimizations that change where float16 rounding happens."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.openvino.patterns import decomposed_norm, epsilon_of, is_layer_norm
from nbutils.float16.openvino.plugin import HELPER, plan
from nbutils.openvino.graph import Key, constant_keys, is_float, key, kind


def _with_constant(node: ov.Node, constants: set[Key]) -> tuple[str, ov.Output, ov.Output] | None:
    """The node as a sum or a product of a tensor and a constant."""
    if kind(node) not in ("Add", "Subtract", "Multiply", "Divide") or not is_float(node.output(0)):
        return None
    tensor, constant = node.input_values()
    if kind(node) in ("Add", "Multiply") and key(tensor) in constants:
        tensor, constant = constant, tensor
    if key(tensor) in constants or key(constant) not in constants:
        return None
    if kind(node) in ("Add", "Multiply"):
        return kind(node), tensor, constant
    if kind(node) == "Subtract":
        return "Add", tensor, ops.negative(constant).output(0)
    one = ops.constant(np.float32(1), constant.element_type)
    return "Multiply", tensor, ops.divide(one, constant).output(0)


def reorder(model: ov.Model) -> None:
    """Rewrites a private copy as the plugin does. Merged constants may overflow where neither did alone."""
    constants, planned = constant_keys(model), plan(model)
    fixed = planned.float32 | planned.folded

    def replace(node: ov.Node, new: ov.Node, *helpers: ov.Node) -> None:
        for index, helper in enumerate(helpers):
            helper.friendly_name = f"{node.friendly_name}{HELPER}{index}"
        new.friendly_name = node.friendly_name
        ov.utils.replace_node(node, new)

    for node in model.get_ordered_ops():
        if (norm := decomposed_norm(node)) and is_layer_norm(norm):
            x, eps = norm[0].input_value(0).node.input_value(0), epsilon_of(norm[2])
            replace(norm[-1], ops.mvn(x, norm[1].input_value(1), True, eps, "inside_sqrt"))
    for node in model.get_ordered_ops():
        outer = node.friendly_name not in fixed and _with_constant(node, constants)
        if not outer or len(outer[1].get_target_inputs()) != 1 or outer[1].node.friendly_name in fixed:
            continue
        inner = _with_constant(outer[1].node, constants)
        if not inner or (inner[0], outer[0]) == ("Multiply", "Add"):
            continue
        if inner[0] == "Add" != outer[0] and kind(inner[1].node) in ("MatMul", "Convolution"):
            continue  # a bias stays with its layer
        join = ops.add if outer[0] == "Add" else ops.multiply
        merged = join(inner[2], outer[2])
        if inner[0] == outer[0]:
            replace(node, join(inner[1], merged), merged)
        else:
            product = ops.multiply(inner[1], outer[2])
            replace(node, ops.add(product, merged), merged, product)
        constants.add(key(merged.output(0)))
