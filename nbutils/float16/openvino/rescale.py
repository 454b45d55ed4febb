"""Rewrites a graph so that each large tensor is stored divided by a power of two.

A tensor with exponent e holds its true value × 2⁻ᵉ. Powers of two change no digit, so the function
stays the same. Each rule below says how an operation turns its inputs' exponents into its output's.
"""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.limits import FLOAT16_MAX, SAFE_PEAK
from nbutils.float16.openvino.fused_ops import PRODUCTS
from nbutils.float16.openvino.overflow import Scan
from nbutils.float16.openvino.runtime_info import keep_in_float32
from nbutils.float16.openvino.tensor_roles import COMPARING
from nbutils.openvino import graph
from nbutils.openvino.graph import Key, finite_peak, is_float, key, kind, plain_constant, scalar

_TARGET_PEAK = 2.0**7  # where a peak is put when it has to come back up
_SMALLEST_PEAK = 2.0**-4  # below this, a tensor's small values lose digits as subnormals
_SMALLEST_EPS = 2.0**-31  # a GPU stores 1 / sqrt(eps) in float16, or a row of zeros becomes NaN
_LARGEST_SHIFT = {"up": 15, "down": 24}  # the factor itself has to be a float16

# Operations with f(2ᵉ·x, 2ᵉ·y) = 2ᵉ·f(x, y), and the inputs for which that holds.
_JOINING: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(graph.MOVING_VALUES | {"Roll", "DepthToSpace", "SpaceToDepth", "Identity"}, (0,)),
    **dict.fromkeys(("Add", "Subtract", "Maximum", "Minimum"), (0, 1)),
    **dict.fromkeys(("ScatterUpdate", "ScatterNDUpdate"), (0, 2)),
    "Concat": None,  # all of them
    "Select": (1, 2),
    "Pad": (0, 3),
}
_PASSING: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(("Relu", "PRelu", "Abs", "Negative", "Clamp", "Interpolate", "TopK", "CumSum"), (0,)),
    **dict.fromkeys(("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"), (0,)),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2"), (0,)),
    **dict.fromkeys(COMPARING, (0, 1)),
    "ScaledDotProductAttention": (2,),
}
_GROWING = ("Add", "Subtract", "ReduceSum", "ReduceL1", "ReduceL2", "CumSum", "PRelu", "Interpolate")
_PRODUCTS = (*PRODUCTS, "Multiply", "Einsum", "GroupConvolutionBackpropData")
_NORMS = {"MVN": "eps", "GroupNormalization": "epsilon", "NormalizeL2": "eps"}
_SCALE_INVARIANT = ("ShapeOf", "IsNaN", "IsInf", "IsFinite", "Sign", "NonZero")


class CannotRescaleError(Exception):
    def __init__(self, node: ov.Node, reason: str) -> None:
        super().__init__(f"{kind(node)} {node.friendly_name!r} {reason}")


def _exponent_for(peak: float, limit: float) -> int:
    """The smallest exponent that stores `peak` at or under `limit`."""
    return math.ceil(math.log2(max(peak, 2.0**-100) / limit))


def _scaled_ports(node: ov.Node) -> list[int]:
    ports = _JOINING.get(kind(node), _PASSING.get(kind(node), ()))
    return [port for port in range(node.get_input_size()) if ports is None or port in ports]


def pooled_peaks(scan: Scan) -> dict[Key, float]:
    """Tensors that are added or joined share their largest peak.

    A spike in a residual stream comes layers earlier for one input than for another.
    """
    from networkx.utils import UnionFind  # a slow import, which only a repair needs

    activations = scan.peaks.keys() - scan.roles.constants
    groups = UnionFind(activations)
    for node in scan.model.get_ordered_ops():
        if kind(node) in _JOINING:
            joined = [*(node.input_value(port) for port in _scaled_ports(node)), *node.outputs()]
            groups.union(*activations.intersection(map(key, joined)))
    pooled: dict[Key, float] = {}
    for group in groups.to_sets():
        pooled |= dict.fromkeys(group, max(scan.peaks[name] for name in group))
    return pooled


class _Rescaler:
    def __init__(self, scan: Scan) -> None:
        self.roles, self.peaks, self.pooled = scan.roles, dict(scan.peaks), pooled_peaks(scan)
        self.exponents: dict[Key, int] = {}
        self.copies: dict[tuple[Key, int], ov.Output] = {}

    def exponent(self, node: ov.Node, port: int) -> int:
        return self.exponents.get(key(node.input_value(port)), 0)

    def needed(self, node: ov.Node) -> int:
        """The smallest exponent that the node's output may have."""
        return _exponent_for(self.pooled.get(key(node.output(0)), 0.0), SAFE_PEAK)

    def stored_peak(self, node: ov.Node, port: int) -> float:
        """0 where it is unknown, as for compressed weights."""
        tensor = node.input_value(port)
        values = plain_constant(tensor)
        if values is not None:
            return finite_peak(values)
        return self.peaks.get(key(tensor), 0.0) * 2.0 ** -self.exponent(node, port)

    def feed(self, node: ov.Node, port: int, exponent: int) -> None:
        """Makes the node read this input at `exponent`. Other readers of the tensor are not affected."""
        tensor, shift = node.input_value(port), exponent - self.exponent(node, port)
        if shift == 0 or not is_float(tensor):
            return
        peak = self.peaks.get(key(tensor), 0.0)
        if shift < 0 and peak * 2.0**-exponent > FLOAT16_MAX:
            raise CannotRescaleError(node, f"needs the true value of its input, which reaches {peak:,.0f}")
        if (key(tensor), shift) not in self.copies:
            copy = self.copies[key(tensor), shift] = _times_power_of_two(tensor, -shift, node)
            self.exponents[key(copy)], self.peaks[key(copy)] = exponent, peak
        node.input(port).replace_source_output(self.copies[key(tensor), shift])

    def visit(self, node: ov.Node) -> None:
        if kind(node) in _SCALE_INVARIANT or all(key(one) in self.roles.constants for one in node.outputs()):
            return
        ports, exponent = self.apply_rule(node)
        for port in range(node.get_input_size()):
            if port not in ports:
                self.feed(node, port, 0)
        self.exponents.update((key(tensor), exponent) for tensor in node.outputs() if is_float(tensor))

    def apply_rule(self, node: ov.Node) -> tuple[Sequence[int], int]:
        """Returns the inputs that may stay scaled, and the output's exponent."""
        operation, gives_floats = kind(node), is_float(node.output(0))
        if key(node.output(0)) in self.roles.masks or (operation == "Convert" and not gives_floats):
            return (), 0
        if operation in _NORMS:
            return (0,), self.norm(node)
        has_two_operands = operation != "Einsum" or node.get_input_size() == 2
        if operation in (*_PRODUCTS, "Divide") and gives_floats and has_two_operands:
            for port in (0, 1):
                self.rescale_operand(node, port)
            return (0, 1), self.quotient(node) if operation == "Divide" else self.product(node)
        power = 0.5 if operation == "Sqrt" else scalar(node.input_value(1)) if operation == "Power" else None
        if power and (2 * power).is_integer() and gives_floats:
            return (0,), self.power(node, power)
        ports = _scaled_ports(node)
        return ports, self.align(node, ports) if ports else 0

    def rescale_operand(self, node: ov.Node, port: int) -> None:
        """Brings a constant that is too large down, and an activation that has become tiny back up."""
        name = key(node.input_value(port))
        if name in self.roles.constants and name in self.peaks:
            self.feed(node, port, _exponent_for(self.peaks[name], SAFE_PEAK))
        elif self.roles.is_activation(node.output(0)):
            self.feed(node, port, self.lifted(name, self.exponent(node, port)))

    def lifted(self, name: Key, exponent: int) -> int:
        """`exponent`, or a smaller one if the tensor would be so tiny that it loses digits."""
        peak = self.pooled.get(name, math.inf)
        is_tiny = exponent > 0 and peak * 2.0**-exponent < 1
        return max(0, _exponent_for(peak, _TARGET_PEAK)) if is_tiny else exponent

    def align(self, node: ov.Node, ports: Sequence[int]) -> int:
        varying = [port for port in ports if key(node.input_value(port)) not in self.roles.constants]
        exponent = max((self.exponent(node, port) for port in varying), default=0)
        if kind(node) in _JOINING:
            exponent = self.lifted(key(node.output(0)), exponent)
        if exponent < 0 and len(ports) > 1 and key(node.output(0)) not in self.roles.protected:
            exponent = 0
        if kind(node) in _GROWING:
            exponent = max(exponent, self.needed(node))
        for port in ports:
            self.feed(node, port, exponent)
        if kind(node) == "Clamp" and exponent:
            for bound in ("min", "max"):
                node.set_attribute(bound, node.get_attributes()[bound] * 2.0**-exponent)
        return exponent

    def product(self, node: ov.Node) -> int:
        """Shrinks a constant operand if it has the digits to spare, and otherwise the larger operand."""
        excess = self.needed(node) - self.exponent(node, 0) - self.exponent(node, 1)
        if excess > 0:
            peaks = [self.stored_peak(node, port) for port in (0, 1)]
            shrinkable = [port for port in (0, 1) if peaks[port] * 2.0**-excess >= _SMALLEST_PEAK]
            constant = [port for port in shrinkable if plain_constant(node.input_value(port)) is not None]
            port = constant[0] if constant else int(peaks[1] > peaks[0])
            share = excess if (shrinkable and excess <= 14) or not min(peaks) else (excess + 1) // 2
            self.feed(node, port, self.exponent(node, port) + share)
            self.feed(node, 1 - port, self.exponent(node, 1 - port) + excess - share)
        return self.exponent(node, 0) + self.exponent(node, 1)

    def quotient(self, node: ov.Node) -> int:
        self.feed(node, 0, max(self.exponent(node, 0), self.needed(node) + self.exponent(node, 1)))
        return self.exponent(node, 0) - self.exponent(node, 1)

    def power(self, node: ov.Node, power: float) -> int:
        exponent = self.exponent(node, 0)
        if power > 0:
            exponent = max(exponent, math.ceil(self.needed(node) / power))
        elif exponent * power < self.needed(node):
            exponent = math.floor(self.needed(node) / power)
        if not (exponent * power).is_integer():
            exponent += 1 if power > 0 else -1
        self.feed(node, 0, exponent)
        return int(exponent * power)

    def norm(self, node: ov.Node) -> int:
        """A norm cancels any scale of its input, once its epsilon is scaled to match."""
        attributes, name = node.get_attributes(), _NORMS[kind(node)]
        exponent = self.exponent(node, 0)
        if exponent == 0 or not attributes.get("normalize_variance", True):
            return exponent
        degree = 1 if str(attributes.get("eps_mode")).lower() == "outside_sqrt" else 2
        node.set_attribute(name, scaled := attributes[name] * 2.0 ** (-degree * exponent))
        if scaled ** (2 / degree) < _SMALLEST_EPS:
            keep_in_float32(node)
        return 0


def _times_power_of_two(tensor: ov.Output, power: int, user: ov.Node) -> ov.Output:
    values = plain_constant(tensor)
    if values is not None and tensor.element_type == ov.Type.f32:
        scaled = ops.constant(values.astype(np.float32) * np.float32(2.0**power))
    elif -_LARGEST_SHIFT["down"] <= power <= _LARGEST_SHIFT["up"]:
        scaled = ops.multiply(tensor, ops.constant(2.0**power, tensor.element_type))
    else:
        raise CannotRescaleError(user, f"needs its input multiplied by 2^{power}, which float16 lacks")
    scaled.friendly_name = f"{tensor.node.friendly_name}/times_2^{power}_{tensor.index}"
    return scaled.output(0)


def rescale(scan: Scan) -> bool:
    """Rewrites `scan.model` in place, and says whether anything changed."""
    rescaler = _Rescaler(scan)
    named = [(port.names, port.node.input_value(0)) for port in scan.model.outputs]
    for node in scan.model.get_ordered_ops():
        rescaler.visit(node)
    for port, (names, before) in zip(scan.model.outputs, named, strict=True):
        if key(port.node.input_value(0)) != key(before):  # an output's names move to its true value
            before.tensor.set_names(set())
            port.tensor.set_names(names)
    scan.model.validate_nodes_and_infer_types()
    return bool(rescaler.copies)
