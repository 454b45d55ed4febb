"""What OpenVINO's GPU plugin makes of a graph: what it fuses, reorders, scales and keeps in float32.

This follows release 2026.4. Where a shield of the plugin's is uncertain, it is left out.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.graphs.rounding import SMALLEST_NORMAL
from nbutils.openvino.devices import core
from nbutils.openvino.graph import (
    REARRANGING,
    SELECTING,
    VARYING,
    Key,
    constant_keys,
    is_float,
    key,
    kind,
    only_user,
    scalar,
    sources,
    users,
)

STAMP = ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"]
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
_SPREADING_FLOAT32 = _ELEMENTWISE | {
    *("Squeeze", "Unsqueeze", "Reshape", "Broadcast", "Tile", "Concat", "Slice", "StridedSlice", "Split"),
    *("VariadicSplit", "ReduceSum", "ReduceMean", "MVN", "NormalizeL2"),
}
_CARRYING_A_FACTOR = (REARRANGING | SELECTING | {"Relu", "Clamp", "Divide", "ReduceMean"}) - {"Convert"}
_TAKING_A_SHAPE = ("Reshape", "Broadcast", "Interpolate", "Slice", "StridedSlice", "Tile", "Range")
_MARKED_XML = b"""<net name="" version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="precise" version="0"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@functools.cache
def _mark() -> tuple[str, ov.OVAny, ov.Model]:
    """Python cannot make the attribute, but it can copy one that was read from XML."""
    model = core().read_model(_MARKED_XML)
    [(name, value)] = model.get_parameters()[0].rt_info.items()
    return name, value, model


def keep_in_float32(node: ov.Node) -> None:
    name, value, _ = _mark()
    node.set_rt_info(value, name)


def stamped_factor(model: ov.Model) -> float | None:
    factor = float(model.get_rt_info(STAMP).astype(str)) if model.has_rt_info(STAMP) else 0
    return factor if factor > 0 else None


def remove_stamp(model: ov.Model) -> None:
    if model.has_rt_info(STAMP):
        section, factor = STAMP
        others = {
            name: value for name, value in model.get_rt_info(section).astype(dict).items() if name != factor
        }
        del model.get_rt_info()[section]
        for name, value in others.items():
            model.set_rt_info(value, [section, name])


def has_cache(model: ov.Model) -> bool:
    """The plugin ignores the stamp of such a language model."""
    return any(kind(sink.input_value(0).node) == "Concat" for sink in model.get_sinks())


def _exponent(node: ov.Node) -> float | None:
    if kind(node) == "Power":
        return scalar(node.input_value(1))
    if kind(node) == "Multiply" and key(node.input_value(0)) == key(node.input_value(1)):
        return 2
    return (
        0.5
        if kind(node) == "Sqrt"
        else -1
        if kind(node) == "Divide" and scalar(node.input_value(0)) == 1
        else None
    )


def _axes(node: ov.Node) -> list[int]:
    """Counted from the end. Empty if they are not known."""
    rank, axes = node.get_input_partial_shape(0).rank, node.input_value(1).node
    if kind(axes) != "Constant":
        return []
    length = rank.get_length() if rank.is_static else 99
    return sorted(axis if axis < 0 else axis - length for axis in axes.data.ravel().tolist())


def over_last_axes(node: ov.Node) -> bool:
    return bool(axes := _axes(node)) and axes[0] == -len(axes)


def _epsilon(node: ov.Node) -> float | None:
    found = [value for value in map(scalar, node.input_values()) if value is not None]
    return found[0] if found and kind(node) in ("Add", "Maximum") else None


def _written_out_norm(square: ov.Node) -> list[ov.Node]:
    """The nodes of x / sqrt(mean(x²) + eps) in any spelling, from the square on."""
    mean = only_user(square, "ReduceMean") if _exponent(square) == 2 else None
    with_eps = mean and only_user(mean, "Add")
    root = with_eps and _epsilon(with_eps) is not None and only_user(with_eps, "Sqrt", "Power")
    if not root or (power := _exponent(root)) not in (0.5, -0.5):
        return []
    nodes: list[ov.Node] = [square, mean, with_eps, root]
    if power == 0.5 and (inverse := only_user(root, "Divide", "Power")) and _exponent(inverse) == -1:
        nodes, power = [*nodes, inverse], -0.5
    last = only_user(nodes[-1], "Divide" if power == 0.5 else "Multiply")
    operands = [key(square.input_value(0)), key(nodes[-1].output(0))]
    matches = last and [*map(key, last.input_values())] in (operands, operands[:: 1 if power > 0 else -1])
    return [*nodes, last] if matches else []


def _is_layer_norm(norm: list[ov.Node]) -> bool:
    centred = norm[0].input_value(0).node
    if kind(centred) != "Subtract" or kind(mean := centred.input_value(1).node) != "ReduceMean":
        return False
    divides = kind(norm[-1]) == "Divide" or (kind(norm[-2]) == "Power" and _exponent(norm[-2]) == -1)
    return (
        divides and key(mean.input_value(0)) == key(centred.input_value(0)) and _axes(mean) == _axes(norm[1])
    )


def _fused(node: ov.Node) -> list[ov.Node]:
    """A norm or a softmax from this node on that becomes one kernel, which computes in float32."""
    if kind(node) == "Exp" and sorted(map(kind, ends := users(node))) == ["Divide", "ReduceSum"]:
        divide, total = sorted(ends, key=kind)
        return [node, total, divide] if key(divide.input_value(1)) == key(total.output(0)) else []
    if not (norm := _written_out_norm(node)):
        return []
    if _is_layer_norm(norm):
        return norm if over_last_axes(norm[1]) or _divides_by_epsilon(norm[2]) else []
    return norm if _axes(norm[1]) == [-1] and (kind(norm[3]) == "Sqrt" or _exponent(norm[3]) == -0.5) else []


def _divides_by_epsilon(node: ov.Node) -> list[ov.Node]:
    """The divisions by this node, if it adds an epsilon that float16 cannot hold well."""
    if (eps := _epsilon(node)) is None or eps > SMALLEST_NORMAL:
        return []
    divisors = [node, *(user for user in users(node) if kind(user) == "Sqrt")]
    inverses = [user for user in users(node) if kind(user) == "Power" and (_exponent(user) or 0) < 0]
    uses = [use for divisor in divisors for use in divisor.output(0).get_target_inputs()]
    return [use.get_node() for use in uses if (kind(use.get_node()), use.get_index()) == ("Divide", 1)] + [
        user for inverse in inverses for user in users(inverse) if kind(user) == "Multiply"
    ]


def _reach(
    start: Iterable[ov.Node], step: Callable[[ov.Node], list[ov.Node]], enters: Callable[[ov.Node], object]
) -> dict[str, ov.Node]:
    found = {node.friendly_name: node for node in start}
    waiting = list(found.values())
    while waiting:
        for node in step(waiting.pop()):
            if node.friendly_name not in found and enters(node):
                found[node.friendly_name] = node
                waiting.append(node)
    return found


def _is_float32(node: ov.Node) -> bool:
    return node.get_output_element_type(0) == ov.Type.f32


def _lacks_kernel(node: ov.Node) -> bool:
    """These are written out in smaller operations, which get no mark."""
    return kind(node) in ("NormalizeL2", "Einsum") or (kind(node) == "MVN" and not over_last_axes(node))


def _is_written_out_in_float32(node: ov.Node) -> bool:
    has_small_epsilon = kind(node) == "MVN" and node.get_attributes()["eps"] <= SMALLEST_NORMAL
    return _is_float32(node) and _lacks_kernel(node) and (has_small_epsilon or kind(node) == "NormalizeL2")


def _sensitive(node: ov.Node) -> list[ov.Node]:
    """Where the plugin, or the model's own mark, starts a stretch of float32."""
    is_marked = _mark()[0] in node.rt_info and not _lacks_kernel(node)
    if is_marked or kind(node) in ("Range", "RandomUniform"):
        return [node]
    if kind(node) == "Exp":
        after = _reach([node], users, lambda user: kind(user) in _SPREADING_FLOAT32)
        return [node] if {"ReduceSum", "ReduceMean"} & {*map(kind, after.values())} else []
    if kind(node) == "Multiply" and {"Sin", "Cos"} <= {*map(kind, users(node))}:
        return [node, *sources(node)]
    return _divides_by_epsilon(node)


def _rotary_angles(cosine: ov.Node) -> list[ov.Node]:
    """Positions times frequencies, on their way to a rotary embedding of queries and keys."""
    before = _reach([cosine], sources, lambda node: kind(node) in ("Concat", "Transpose", "MatMul"))
    products = [node for node in before.values() if kind(node) == "MatMul"]
    after = _reach([cosine], users, lambda node: kind(node) in ("Multiply", "Unsqueeze", "Reshape"))
    rotates = any(kind(n) == "Multiply" and n.get_output_partial_shape(0).rank == 4 for n in after.values())
    if len(products) != 1 or len(before) != 4 or not rotates:
        return []
    positions = _reach(products, sources, lambda node: kind(node) in REARRANGING and _is_float32(node))
    ends = [end for joined in sources(cosine) for end in users(joined) if kind(end) in ("Sin", "Cos")]
    return [*before.values(), *ends, *positions.values()]


def _computing_shapes(nodes: list[ov.Node]) -> set[str]:
    """What turns sizes into other sizes."""
    sizes: set[str] = set()
    for node in nodes:
        derived = kind(node) not in VARYING and all(source.friendly_name in sizes for source in sources(node))
        if derived or kind(node) == "ShapeOf":
            sizes.add(node.friendly_name)
    wanted = [source for node in nodes if kind(node) in _TAKING_A_SHAPE for source in sources(node)[1:]]
    return sizes & {*_reach(wanted, sources, lambda node: node.friendly_name in sizes)}


def _float32_after_product(product: ov.Node, wide: set[str]) -> Iterable[str]:
    """A layer's kernel takes over the elementwise nodes after it, and runs them in its own precision."""
    node = only_user(product, *_ELEMENTWISE)
    while node and (node.friendly_name in wide or kind(node) == "Add"):
        yield node.friendly_name
        node = only_user(node, *_ELEMENTWISE)


def _skipped(first: ov.Node, wide: set[str]) -> list[ov.Node]:
    """A fault of the plugin's: a cast or a CumSum takes over two or more activations, and then runs none."""
    if kind(first) not in (*_ACTIVATIONS, "Swish") or not is_float(first.output(0)):
        return []
    source, is_wide = sources(first)[0], first.friendly_name in wide
    is_alone = [user.friendly_name in wide for user in users(source)].count(is_wide) == 1
    if kind(source) in ("Parameter", "Convert"):
        given = source.input_value(0) if kind(source) == "Convert" else source.output(0)
        casts = not is_float(given) or (kind(source) == "Parameter" and _is_float32(source) and not is_wide)
    else:
        casts = is_wide != (source.friendly_name in wide)
    casts = casts and (is_alone or is_wide) and first.get_output_partial_shape(0).is_static
    chain = [first] if casts or (kind(source) == "CumSum" and is_alone) else []
    while chain and (node := only_user(chain[-1], *_ACTIVATIONS, "Swish")):
        if (node.friendly_name in wide) != is_wide:
            break
        chain.append(node)
    return chain if chain[1:] else []


@dataclass(frozen=True)
class Plan:
    """By node name: `wide` nodes compute in float32, but the `narrowed` ones still store float16.

    `scaled` nodes work on values divided by `factor` or its square, and `skipped` ones do nothing.
    """

    wide: set[str]
    narrowed: set[str]
    skipped: set[str]
    scaled: dict[str, float]
    factor: float


def plan(model: ov.Model) -> Plan:
    nodes, constants = model.get_ordered_ops(), constant_keys(model)
    groups = [group for node in nodes if (group := _fused(node))]
    fused = {node.friendly_name for group in groups for node in group}

    def is_open(node: ov.Node) -> bool:  # a fused node loses its mark, and passes none on
        return _is_float32(node) and node.friendly_name not in fused

    def spreads(node: ov.Node) -> bool:
        return kind(node) in _SPREADING_FLOAT32 and is_open(node)

    seeds = filter(is_open, (seed for node in nodes for seed in _sensitive(node)))
    wide = set(_reach(_reach(seeds, users, spreads).values(), sources, spreads))
    narrowed = {node.friendly_name for group in groups for node in (group[-1], group[0].input_value(0).node)}
    for node in nodes:
        name = node.friendly_name
        if kind(node) == "MatMul" and name not in wide and key(node.input_value(1)) in constants:
            wide -= {*_float32_after_product(node, wide)}
        elif kind(node) == "Cos" and (angles := _rotary_angles(node)):
            narrowed |= {n.friendly_name for n in angles if kind(n) in ("Sin", "Cos")} - wide
            wide |= {n.friendly_name for n in angles}
        elif name not in wide and _is_written_out_in_float32(node):
            wide.add(name)
            narrowed.add(name)
    wide |= fused | _computing_shapes(nodes)
    for node in nodes:
        readers = {user.friendly_name for user in users(node) if kind(user) not in ("ShapeOf", "Result")}
        if kind(node) == "Parameter" and readers <= wide and _is_float32(node):
            wide.add(node.friendly_name)
        elif kind(node) in ("Parameter", "ReadValue", "Assign"):
            wide.discard(node.friendly_name)

    factor = 1.0 if has_cache(model) else stamped_factor(model) or 1.0
    scaled: dict[str, float] = {}
    for node in nodes if factor != 1 else []:
        if node.friendly_name not in fused and (carried := _carried(node, factor, scaled, constants)) != 1:
            scaled[node.friendly_name] = carried
    wide -= {name for name in scaled if scaled[name] > factor}  # a square's epsilon is scaled in float16
    varying = (
        node for node in nodes if key(node.output(0)) not in constants and node.friendly_name not in fused
    )
    in_float32 = wide - fused
    skipped = {node.friendly_name for first in varying for node in _skipped(first, in_float32)}
    return Plan(wide, narrowed, skipped, scaled, factor)


def _carried(node: ov.Node, factor: float, scaled: dict[str, float], constants: set[Key]) -> float:
    """A product divides its input by the factor, which is put back as late as these nodes allow."""
    given = [scaled.get(source.friendly_name, 1.0) for source in sources(node)]
    if kind(node) in ("MatMul", "Convolution"):
        return factor
    if kind(node) == "Multiply":
        return (
            math.prod(given) if all(key(t) not in constants or scalar(t) for t in node.input_values()) else 1
        )
    if kind(node) in ("Add", "Concat"):
        return max(given) if kind(node) == "Add" else min(given)
    return given[0] if kind(node) in _CARRYING_A_FACTOR else 1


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
    constants, wide = constant_keys(model), plan(model).wide

    def replace(node: ov.Node, new: ov.Node, *helpers: ov.Node) -> None:
        for index, helper in enumerate(helpers):
            helper.friendly_name = f"{node.friendly_name}//{index}"
        new.friendly_name = node.friendly_name
        ov.utils.replace_node(node, new)

    for node in model.get_ordered_ops():
        if (norm := _written_out_norm(node)) and _is_layer_norm(norm):
            x, eps = norm[0].input_value(0).node.input_value(0), _epsilon(norm[2])
            replace(norm[-1], ops.mvn(x, norm[1].input_value(1), True, eps, "inside_sqrt"))
    for node in model.get_ordered_ops():
        outer = node.friendly_name not in wide and _with_constant(node, constants)
        if not outer or len(outer[1].get_target_inputs()) != 1 or outer[1].node.friendly_name in wide:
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
