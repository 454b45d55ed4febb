"""Matches the subgraphs that OpenVINO's GPU plugin fuses or keeps in float32, such as decomposed norms."""

from collections.abc import Callable, Iterable

import openvino as ov
from nbutils.float16.limits import SMALLEST_NORMAL
from nbutils.float16.openvino.release import SINCE_2026_5
from nbutils.openvino.graph import REARRANGING, key, kind, only_user, scalar, sources, users


def reachable(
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


def is_float32(node: ov.Node) -> bool:
    return node.get_output_element_type(0) == ov.Type.f32


def _exponent(node: ov.Node) -> float | None:
    if kind(node) == "Power":
        return scalar(node.input_value(1))
    if kind(node) == "Multiply" and key(node.input_value(0)) == key(node.input_value(1)):
        return 2
    if kind(node) == "Sqrt":
        return 0.5
    return -1 if kind(node) == "Divide" and scalar(node.input_value(0)) == 1 else None


def _axes(node: ov.Node) -> list[int]:
    """Counted from the end. Empty if they are not known."""
    rank, axes = node.get_input_partial_shape(0).rank, node.input_value(1).node
    if kind(axes) != "Constant":
        return []
    length = rank.get_length() if rank.is_static else 99
    return sorted(axis if axis < 0 else axis - length for axis in axes.data.ravel().tolist())


def over_channels(node: ov.Node, *ranks: int) -> bool:
    """Whether it is over axis 1 at one of these ranks, in a release that has a kernel for that."""
    rank = node.get_input_partial_shape(0).rank
    return SINCE_2026_5 and any(rank == ov.Dimension(n) and _axes(node) == [1 - n] for n in ranks)


def has_kernel_axes(node: ov.Node) -> bool:
    """Whether the plugin has a kernel for a layer norm over this node's axes."""
    return (bool(axes := _axes(node)) and axes[0] == -len(axes)) or over_channels(node, 4)


def lacks_kernel(node: ov.Node) -> bool:
    """The plugin decomposes these, and the smaller operations lose the float32 mark."""
    return kind(node) in ("NormalizeL2", "Einsum") or (kind(node) == "MVN" and not has_kernel_axes(node))


def epsilon_of(node: ov.Node) -> float | None:
    found = [value for value in map(scalar, node.input_values()) if value is not None]
    return found[0] if found and kind(node) in ("Add", "Maximum") else None


def decomposed_norm(square: ov.Node) -> list[ov.Node]:
    """The nodes of x / sqrt(mean(x²) + eps) in any of its forms, starting at the square."""
    mean = only_user(square, "ReduceMean") if _exponent(square) == 2 else None
    with_eps = mean and only_user(mean, "Add")
    root = with_eps and epsilon_of(with_eps) is not None and only_user(with_eps, "Sqrt", "Power")
    if not root or (power := _exponent(root)) not in (0.5, -0.5):
        return []
    nodes: list[ov.Node] = [square, mean, with_eps, root]
    if power == 0.5 and (inverse := only_user(root, "Divide", "Power")) and _exponent(inverse) == -1:
        nodes, power = [*nodes, inverse], -0.5
    last = only_user(nodes[-1], "Divide" if power == 0.5 else "Multiply")
    operands = [key(square.input_value(0)), key(nodes[-1].output(0))]
    matches = last and [*map(key, last.input_values())] in (operands, operands[:: 1 if power > 0 else -1])
    return [*nodes, last] if matches else []


def is_layer_norm(norm: list[ov.Node]) -> bool:
    centred = norm[0].input_value(0).node
    if kind(centred) != "Subtract" or kind(mean := centred.input_value(1).node) != "ReduceMean":
        return False
    divides = kind(norm[-1]) == "Divide" or (kind(norm[-2]) == "Power" and _exponent(norm[-2]) == -1)
    is_own_mean = key(mean.input_value(0)) == key(centred.input_value(0))
    return divides and is_own_mean and _axes(mean) == _axes(norm[1])


def fused_from(node: ov.Node) -> list[ov.Node]:
    """A norm or a softmax from this node on that becomes one kernel, which computes in float32."""
    if kind(node) == "Exp" and sorted(map(kind, ends := users(node))) == ["Divide", "ReduceSum"]:
        divide, total = sorted(ends, key=kind)
        return [node, total, divide] if key(divide.input_value(1)) == key(total.output(0)) else []
    if not (norm := decomposed_norm(node)):
        return []
    if is_layer_norm(norm):
        return norm if has_kernel_axes(norm[1]) or divides_by_epsilon(norm[2]) else []
    has_kernel = _axes(norm[1]) == [-1] or over_channels(norm[1], 4, 5)
    return norm if has_kernel and (kind(norm[3]) == "Sqrt" or _exponent(norm[3]) == -0.5) else []


def divides_by_epsilon(node: ov.Node) -> list[ov.Node]:
    """The divisions by this node, if it adds an epsilon that float16 cannot hold well."""
    if (eps := epsilon_of(node)) is None or eps > SMALLEST_NORMAL:
        return []
    divisors = [node, *(user for user in users(node) if kind(user) == "Sqrt")]
    inverses = [user for user in users(node) if kind(user) == "Power" and (_exponent(user) or 0) < 0]
    uses = [use for divisor in divisors for use in divisor.output(0).get_target_inputs()]
    return [use.get_node() for use in uses if (kind(use.get_node()), use.get_index()) == ("Divide", 1)] + [
        user for inverse in inverses for user in users(inverse) if kind(user) == "Multiply"
    ]


def rotary_angles(cosine: ov.Node) -> list[ov.Node]:
    """Positions times frequencies, on their way to a rotary embedding of queries and keys."""
    before = reachable([cosine], sources, lambda node: kind(node) in ("Concat", "Transpose", "MatMul"))
    products = [node for node in before.values() if kind(node) == "MatMul"]
    after = reachable([cosine], users, lambda node: kind(node) in ("Multiply", "Unsqueeze", "Reshape"))
    rotates = any(kind(n) == "Multiply" and n.get_output_partial_shape(0).rank == 4 for n in after.values())
    if len(products) != 1 or len(before) != 4 or not rotates:
        return []
    positions = reachable(products, sources, lambda node: kind(node) in REARRANGING and is_float32(node))
    ends = [end for joined in sources(cosine) for end in users(joined) if kind(end) in ("Sin", "Cos")]
    return [*before.values(), *ends, *positions.values()]
