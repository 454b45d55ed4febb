"""Predicts which nodes OpenVINO's GPU plugin keeps in float32, scales or skips.

When it is uncertain whether the plugin keeps a node in float32, the node counts as float16.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import openvino as ov
from nbutils.float16.limits import SMALLEST_NORMAL
from nbutils.float16.openvino import patterns
from nbutils.float16.openvino.patterns import is_float32, lacks_kernel, reachable
from nbutils.float16.openvino.runtime_info import has_cache, is_marked, stored_scale_factor
from nbutils.openvino import graph
from nbutils.openvino.graph import Key, constant_keys, is_float, key, kind, only_user, scalar, sources, users

HELPER = "//"  # in the name of a node that the plugin adds, after that of the node that it serves
NORMS = ("MVN", "GroupNormalization")
_ACTIVATIONS = {
    *("Abs", "Negative", "Sign", "Sqrt", "Exp", "Log", "Floor", "Ceiling", "Round", "Clamp", "Erf", "Power"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Elu", "Gelu", "Sigmoid", "HSigmoid", "HSwish", "Mish"),
}
_ELEMENTWISE = _ACTIVATIONS | {
    *("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference", "Mod", "FloorMod"),
    *("SoftPlus", "SoftSign"),
}
_PROPAGATING_FLOAT32 = _ELEMENTWISE | {
    *("Squeeze", "Unsqueeze", "Reshape", "Broadcast", "Tile", "Concat", "Slice", "StridedSlice", "Split"),
    *("VariadicSplit", "ReduceSum", "ReduceMean", "MVN", "NormalizeL2"),
}
_CARRYING_A_FACTOR = (graph.MOVING_VALUES | {"Relu", "Clamp", "Divide", "ReduceMean"}) - {"Convert"}
_TAKING_A_SHAPE = ("Reshape", "Broadcast", "Interpolate", "Slice", "StridedSlice", "Tile", "Range")


def _is_decomposed_in_float32(node: ov.Node) -> bool:
    has_small_epsilon = kind(node) == "MVN" and node.get_attributes()["eps"] <= SMALLEST_NORMAL
    return is_float32(node) and lacks_kernel(node) and (has_small_epsilon or kind(node) == "NormalizeL2")


def _sensitive(node: ov.Node) -> list[ov.Node]:
    """Where the plugin, or the model's own mark, starts a float32 region."""
    keeps_mark = is_marked(node) and not lacks_kernel(node)
    if keeps_mark or kind(node) in ("Range", "RandomUniform"):
        return [node]
    if kind(node) == "Exp":
        after = reachable([node], users, lambda user: kind(user) in _PROPAGATING_FLOAT32)
        return [node] if {"ReduceSum", "ReduceMean"} & {*map(kind, after.values())} else []
    if kind(node) == "Multiply" and {"Sin", "Cos"} <= {*map(kind, users(node))}:
        return [node, *sources(node)]
    return patterns.divides_by_epsilon(node)


def _known_from_sizes(nodes: list[ov.Node], *, fixed: bool) -> set[str]:
    """What depends on nothing but constants and shapes, which may have to be `fixed` ones."""
    known: set[str] = set()
    for node in nodes:
        derived = kind(node) not in graph.VARYING and all(one.friendly_name in known for one in sources(node))
        if derived or (kind(node) == "ShapeOf" and (not fixed or node.get_input_partial_shape(0).is_static)):
            known.add(node.friendly_name)
    return known


def _computing_shapes(nodes: list[ov.Node]) -> set[str]:
    sizes = _known_from_sizes(nodes, fixed=False)
    wanted = [source for node in nodes if kind(node) in _TAKING_A_SHAPE for source in sources(node)[1:]]
    return sizes & {*reachable(wanted, sources, lambda node: node.friendly_name in sizes)}


def _float32_after_product(product: ov.Node, float32: set[str]) -> Iterable[str]:
    """The plugin fuses the elementwise nodes after a layer into its kernel, in that layer's precision."""
    node = only_user(product, *_ELEMENTWISE)
    while node and (node.friendly_name in float32 or kind(node) == "Add"):
        yield node.friendly_name
        node = only_user(node, *_ELEMENTWISE)


def _skipped(first: ov.Node, float32: set[str]) -> list[ov.Node]:
    """A plugin bug: two or more activations are fused into a cast or a CumSum, and then never run."""
    if kind(first) not in (*_ACTIVATIONS, "Swish") or not is_float(first.output(0)):
        return []
    source, in_float32 = sources(first)[0], first.friendly_name in float32
    is_alone = [user.friendly_name in float32 for user in users(source)].count(in_float32) == 1
    if kind(source) in ("Parameter", "Convert"):
        given = source.input_value(0) if kind(source) == "Convert" else source.output(0)
        casts = not is_float(given) or (kind(source) == "Parameter" and is_float32(source) and not in_float32)
    else:
        casts = in_float32 != (source.friendly_name in float32)
    casts = casts and (is_alone or in_float32) and first.get_output_partial_shape(0).is_static
    chain = [first] if casts or (kind(source) == "CumSum" and is_alone) else []
    while chain and (node := only_user(chain[-1], *_ACTIVATIONS, "Swish")):
        if (node.friendly_name in float32) != in_float32:
            break
        chain.append(node)
    return chain if chain[1:] else []


@dataclass(frozen=True)
class Plan:
    """By node name: `float32` nodes compute in float32, but the `cast_back` ones still store float16.

    `scaled` nodes work on values divided by `factor` or its square, and `skipped` ones do nothing.
    `folded` nodes are computed while compiling: in float32, but from constants that are already rounded.
    """

    float32: set[str]
    cast_back: set[str]
    folded: set[str]
    skipped: set[str]
    scaled: dict[str, float]
    factor: float


def plain_plan(model: ov.Model) -> Plan:
    """For a runtime that fuses nothing. A graph that has float16 inside also keeps its own float32."""
    nodes, constants = model.get_ordered_ops(), constant_keys(model)
    computed = [node for node in nodes if key(node.output(0)) not in constants]
    is_mixed = any(node.get_output_element_type(0) == ov.Type.f16 for node in computed)
    float32 = {node.friendly_name for node in computed if is_mixed and is_float32(node)}
    norms = {node.friendly_name for node in computed if kind(node) in (*NORMS, "NormalizeL2", "ReduceL2")}
    float32 |= norms | _computing_shapes(nodes)
    return Plan(float32, norms, _known_from_sizes(nodes, fixed=True), set(), {}, 1)


def plan(model: ov.Model) -> Plan:
    nodes, constants = model.get_ordered_ops(), constant_keys(model)
    groups = [group for node in nodes if (group := patterns.fused_from(node))]
    fused = {node.friendly_name for group in groups for node in group}

    def is_open(node: ov.Node) -> bool:  # a fused node loses its mark, and passes none on
        return is_float32(node) and node.friendly_name not in fused

    def propagates(node: ov.Node) -> bool:
        return kind(node) in _PROPAGATING_FLOAT32 and is_open(node)

    seeds = filter(is_open, (seed for node in nodes for seed in _sensitive(node)))
    float32 = set(reachable(reachable(seeds, users, propagates).values(), sources, propagates))
    cast_back = {node.friendly_name for group in groups for node in (group[-1], group[0].input_value(0).node)}
    for node in nodes:
        name = node.friendly_name
        if kind(node) == "MatMul" and name not in float32 and key(node.input_value(1)) in constants:
            float32 -= {*_float32_after_product(node, float32)}
        elif kind(node) == "Cos" and (angles := patterns.rotary_angles(node)):
            cast_back |= {n.friendly_name for n in angles if kind(n) in ("Sin", "Cos")} - float32
            float32 |= {n.friendly_name for n in angles}
        elif name not in float32 and _is_decomposed_in_float32(node):
            float32.add(name)
            cast_back.add(name)
    float32 |= fused | _computing_shapes(nodes)
    for node in nodes:
        readers = {user.friendly_name for user in users(node) if kind(user) not in ("ShapeOf", "Result")}
        if kind(node) == "Parameter" and readers <= float32 and is_float32(node):
            float32.add(node.friendly_name)
        elif kind(node) in ("Parameter", "ReadValue", "Assign"):
            float32.discard(node.friendly_name)

    factor = 1.0 if has_cache(model) else stored_scale_factor(model) or 1.0
    scaled: dict[str, float] = {}
    for node in nodes if factor != 1 else []:
        if node.friendly_name not in fused and (carried := _carried(node, factor, scaled, constants)) != 1:
            scaled[node.friendly_name] = carried
    float32 -= {name for name in scaled if scaled[name] > factor}  # a square's epsilon is scaled in float16
    folded = {name for name in _known_from_sizes(nodes, fixed=True) if HELPER not in name}
    varying = (node for node in nodes if node.friendly_name not in folded and node.friendly_name not in fused)
    in_float32 = float32 - fused
    skipped = {node.friendly_name for first in varying for node in _skipped(first, in_float32)}
    return Plan(float32, cast_back, folded, skipped, scaled, factor)


def _is_offset(node: ov.Node, constants: set[Key]) -> bool:
    """Whether a table was added after a Reshape, as to Sana's gates. Then a product merges no factors."""
    while kind(node) in ("Split", "VariadicSplit", "Reshape"):
        node = sources(node)[0]
    added = node.input_values() if kind(node) == "Add" else []
    has_table = any(key(tensor) in constants and scalar(tensor) is None for tensor in added)
    return has_table and any(kind(one.node) == "Reshape" and key(one) not in constants for one in added)


def _carried(node: ov.Node, factor: float, scaled: dict[str, float], constants: set[Key]) -> float:
    """A product divides its input by the factor, which is put back as late as these nodes allow."""
    given = [scaled.get(source.friendly_name, 1.0) for source in sources(node)]
    if kind(node) in ("MatMul", "Convolution"):
        return factor
    if kind(node) == "Multiply":
        if any(key(tensor) in constants and not scalar(tensor) for tensor in node.input_values()):
            return 1
        return max(given) if any(_is_offset(s, constants) for s in sources(node)) else math.prod(given)
    if kind(node) in ("Add", "Concat"):
        return max(given) if kind(node) == "Add" else min(given)
    return given[0] if kind(node) in _CARRYING_A_FACTOR else 1
