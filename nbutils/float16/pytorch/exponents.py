"""Tracks how each tensor's scale depends on the powers of two by which the weights are divided.

A tensor with exponent e is stored divided by 2ᵉ. Each exponent is a sum of multiples of variables:
the exponents of the weights, of the config's epsilons, and of the slices of fused weights.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from nbutils.float16.pytorch.arithmetic import MATRIX_PRODUCTS
from nbutils.float16.pytorch.epsilons import ConfigEpsilon
from nbutils.float16.pytorch.runner import Location, Observer, Step, peak_of, subsample, typical_of
from nbutils.float16.pytorch.slices import Slices
from nbutils.pytorch.tracing import nested_tensors

Exponent = tuple[tuple[int, float], ...]  # a variable's index, and its multiple
UNSCALED: Exponent = ()
_EPSILON_SHARE = 1e-3  # an epsilon that is not scaled with its variance must stay small beside it
# With w near -1, 1 + w loses digits as a subnormal does. Times this, a sum below 1/8 counts as one.
_AS_SUBNORMAL = 2.0**-16

# Scaling all the operands of one of these scales its result alike.
_LINEAR = {
    *("clone", "copy", "_to_copy", "_unsafe_view", "unsafe_split", "cat", "stack", "repeat", "roll", "flip"),
    *("add", "sub", "rsub", "neg", "abs", "relu", "leaky_relu", "clamp", "clamp_min", "maximum", "minimum"),
    *("sum", "mean", "cumsum", "std", "linalg_vector_norm", "max", "min", "amax", "amin", "sort", "topk"),
    *("embedding", "index", "index_select", "gather", "where", "masked_fill", "fill", "zero", "tril", "triu"),
    *("index_put", "index_add", "index_copy", "scatter", "scatter_add", "masked_scatter"),
    *("im2col", "col2im"),
    *("eq", "ne", "gt", "ge", "lt", "le", "isinf", "isnan"),
}
_LINEAR_FAMILIES = ("upsample_", "_pool", "_pad", "shuffle")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2}
_PRODUCTS = {*MATRIX_PRODUCTS, "mul", "div", "pow", *_POWERS}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided"}
_FILLED = {
    *("full", "full_like", "new_full", "scalar_tensor"),
    *("ones_like", "new_ones", "rand_like", "randn_like"),
}
_SELECTORS = {"indices", "index", "mask", "condition"}


def combined(*terms: tuple[Exponent, float]) -> Exponent:
    total: defaultdict[int, float] = defaultdict(float)
    for exponent, factor in terms:
        for weight, multiple in exponent:
            total[weight] += multiple * factor
    return tuple(sorted(item for item in total.items() if item[1]))


@dataclass(frozen=True)
class Size:
    """A tensor at the operation that makes or uses it. `typical` is infinite if precision is irrelevant."""

    exponent: Exponent
    location: Location | None
    peak: float
    typical: float


class Exponents(Observer):
    """`weights` holds, for each weight, the tensors that share its storage. It follows `samples` samples."""

    def __init__(
        self, weights: Sequence[Sequence[torch.Tensor]], epsilons: Mapping[int, ConfigEpsilon], samples: int
    ) -> None:
        self.must_be_zero: set[Exponent] = set()  # or the function changes
        self.epsilons: dict[Exponent, tuple[float, str]] = {}  # the most that it may be, and the module
        self.sizes: list[Size] = []
        self.seen_by: defaultdict[str | None, set[Exponent]] = defaultdict(set)  # by module
        self.passed: defaultdict[str | None, set[Exponent]] = defaultdict(set)  # into or out of a module
        self.uses: dict[int, set[object]] = {}  # of each weight: its layer, its offset, or None for any other
        self.offsets: dict[int, float] = {}  # the 1 in a norm that multiplies by 1 + w
        self._samples_left, self._first_slice = samples, len(weights) + len(epsilons)
        self._in_config = {(m, one.value): index for index, one in epsilons.items() for m in one.attributes}
        # Views share their storage, and so their exponent. None is for zeros, which suit any.
        self._exponents: WeakKeyDictionary[torch.UntypedStorage, Exponent | None] = WeakKeyDictionary()
        self._sizes: WeakKeyDictionary[torch.UntypedStorage, tuple[float, float]] = WeakKeyDictionary()
        self._weights = {t.untyped_storage(): (index, t) for index, same in enumerate(weights) for t in same}
        self.slices = Slices(self._weights, self._first_slice)
        for index, same in enumerate(weights):
            for tensor in same:
                values = subsample(tensor)
                self._exponents[tensor.untyped_storage()] = ((index, 1.0),)
                self._sizes[tensor.untyped_storage()] = peak_of(values), typical_of(values)
                self.sizes.append(Size(((index, 1.0),), None, peak_of(values), math.inf))

    @property
    def count(self) -> int:
        return self._first_slice + len(self.slices.variables)

    @property
    def fixed(self) -> set[Exponent]:
        """All that must be zero, with the offsets and slices of weights that have more than one use."""
        mixed = [index for index in self.offsets if len(self.uses[index]) > 1]
        return self.must_be_zero | {((index, 1.0),) for index in mixed} | self.slices.constraints(self.uses)

    def _known(self, values: object) -> list[Exponent]:
        found = []
        for tensor in nested_tensors(values):  # a cache starts as an empty tensor, which suits any exponent
            if tensor.numel() and (exponent := self._exponents.get(tensor.untyped_storage(), ())) is not None:
                variable = self.slices.variable_of(tensor)
                found.append(exponent if variable is None else combined((exponent, 1), (((variable, 1),), 1)))
        return found

    def _of(self, value: object) -> Exponent:
        return next(iter(self._known(value)), UNSCALED)

    def _equal(self, exponents: Iterable[Exponent | None]) -> Exponent | None:
        known = sorted((exponent for exponent in exponents if exponent is not None), key=len)
        self.must_be_zero.update(combined((known[0], 1), (other, -1)) for other in known[1:])
        return known[0] if known else None

    def _epsilon(self, step: Step, exponent: Exponent, epsilon: float, sums: torch.Tensor) -> None:
        """`sums` has had the epsilon added. Where it was added to zero, no scale matters."""
        if (variable := self._in_config.get((step.module or "", epsilon))) is not None:
            exponent = combined((exponent, 1), (((variable, 1),), -1))
            if "norm" not in step.operation:  # in float16 it could become zero
                self.sizes.append(Size(((variable, 1.0),), step.location, 0, epsilon))
        if not (exponent and epsilon):
            return
        shares = (sums - epsilon).abs() / abs(epsilon)
        shares = shares[shares > 1e-4]
        room = math.log2(_EPSILON_SHARE * shares.min().item()) if shares.numel() else math.inf
        self.epsilons[exponent] = min((room, step.module or ""), self.epsilons.get(exponent, (math.inf, "")))

    def _offset(self, step: Step) -> float | None:
        """The number, if the step adds one that is no epsilon to a weight. The sum is then what is scaled."""
        weight, number = step.arguments.get("self"), step.arguments.get("other")
        is_sum = step.operation == "add" and "alpha" not in step.arguments and step.results[0] is not weight
        if not (is_sum and isinstance(number, int | float) and abs(number) >= 0.1):
            return None
        if (storage := step.operands[0].untyped_storage()) not in self._weights:
            return None
        self.offsets[self._weights[storage][0]] = number
        typical = typical_of(subsample(step.results[0])) / abs(number) * _AS_SUBNORMAL
        self.sizes.append(Size(self._of(weight), None, 0, typical))
        return number

    def _linear(self, step: Step) -> Exponent | None:
        given, first = step.arguments, step.results[0]
        exponents = self._known([value for name, value in given.items() if name not in _SELECTORS])
        constants = [given.get(name) for name in ("other", "value", "min", "max")]
        numbers = [c for c in constants if isinstance(c, int | float) and 0 < abs(c) < math.inf]
        is_epsilon = step.operation in ("add", "clamp", "clamp_min") and len(numbers) == 1
        if is_epsilon and exponents and 0 < numbers[0] < 0.1 and given.get("max") is None:
            self._epsilon(step, exponents[0], numbers[0], first)
        elif numbers or given.get("ord") == 0 or ("copy" in step.operation and not first.is_floating_point()):
            exponents.append(UNSCALED)
        return self._equal(exponents)

    def _norm(self, step: Step) -> Exponent | None:
        given, exponent = step.arguments, self._of(step.operands[0])
        epsilon = given.get("eps", given.get("epsilon"))
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        result = self._of(given.get("weight"))
        if given.get("running_var") is not None and not given.get("training"):
            variance = self._of(given["running_var"])
            self._epsilon(step, variance, epsilon, given["running_var"] + epsilon)
            self._equal([exponent, self._of(given["running_mean"])])
            result = combined((result, 1), (exponent, 1), (variance, -0.5))
        elif "rms" in step.operation:  # older MPS kernels do not return the inverse deviation
            squares = step.operands[0].float().square().flatten(-len(given["normalized_shape"]))
            self._epsilon(step, combined((exponent, 2)), epsilon, squares.mean(-1) + epsilon)
        else:
            self._epsilon(step, combined((exponent, 2)), epsilon, step.results[2] ** -2)
        return self._equal([result, *self._known(given.get("bias"))])

    def _result(self, step: Step) -> Exponent | None:
        name, given = step.operation, step.arguments
        values = list(given.values())
        if name in _ZEROS or name in _FILLED:
            return None if name in _ZEROS or given.get("fill_value", given.get("s")) == 0 else UNSCALED
        if name in MATRIX_PRODUCTS or name == "mul":
            bias = values.pop(0) if "add" in name else given.get("bias")
            product = combined((self._of(values[0]), 1), (self._of(values[1]), 1))
            return self._equal([product, *self._known(bias)])
        if name == "div" and not given.get("rounding_mode"):
            return combined((self._of(values[0]), 1), (self._of(values[1]), -1))
        if isinstance(power := given["exponent"] if name == "pow" else _POWERS.get(name), int | float):
            return combined((self._of(values[0]), power))
        if name == "_weight_norm_interface":
            return self._of(given["g"])
        if name.startswith("_scaled_dot_product"):
            self.must_be_zero.update([combined((self._of(values[0]), 1), (self._of(values[1]), 1))])
            self.must_be_zero.update(self._known(values[3:]))
            return self._of(values[2])
        if any(f"{kind}_norm" in name for kind in ("group", "layer", "batch", "rms")):
            return self._norm(step)
        if name in _LINEAR or any(family in name for family in _LINEAR_FAMILIES):
            return self._linear(step)
        self.must_be_zero.update(self._known(step.operands))
        return UNSCALED

    def _note_sizes(self, step: Step, tensors: Iterable[torch.Tensor], *, is_factor: bool) -> None:
        for tensor in tensors:
            size, exponent = self._sizes.get(tensor.untyped_storage()), self._of(tensor)
            if self.slices.variable_of(tensor) is not None:
                size = peak_of(values := subsample(tensor)), typical_of(values)
            if size and exponent and step.operation != "_to_copy":
                self.sizes.append(Size(exponent, step.location, size[0], size[1] if is_factor else math.inf))

    def step(self, step: Step) -> None:
        if self._samples_left <= 0:
            return
        name, offset = step.operation, self._offset(step)
        use = offset or self.slices.layer_of(step)
        for operand in step.operands:
            if weight := self._weights.get(operand.untyped_storage()):
                self.uses.setdefault(weight[0], set()).add(use)
            if name != "_unsafe_view":
                self.slices.read(operand, writes=any(result is operand for result in step.results))
        self.seen_by[step.module].update(self._known(step.operands))
        # Underflow in an addend barely affects the sum. In a factor, it carries into the product.
        is_product = name in _PRODUCTS or "norm" in name or "dot" in name
        factors = step.operands[name.startswith(("add", "badd")) :][:2] if is_product else []
        self._note_sizes(step, step.operands, is_factor=False)
        self._note_sizes(step, factors, is_factor=True)
        exponent = self._of(step.operands[0]) if offset else self._result(step)
        for result in filter(torch.Tensor.is_floating_point, step.results):
            storage = result.untyped_storage()
            is_in_place = any(result is operand for operand in step.operands)
            if is_in_place and result.numel() * result.element_size() < storage.nbytes():
                exponent = self._equal([*self._known(result), exponent])
            self._exponents[storage] = exponent
        if step.subsample is not None:
            self._sizes[step.results[0].untyped_storage()] = (
                peak_of(step.subsample),
                typical_of(step.subsample),
            )
            self._note_sizes(step, step.results[:1], is_factor=False)

    def module_boundary(self, modules: Sequence[str | None], tensors: list[torch.Tensor]) -> None:
        exponents = self._known(tensors) if self._samples_left > 0 else []
        self.passed[modules[-1]].update(exponents)
        for module in modules:
            self.seen_by[module].update(exponents)

    def returned(self, tensors: list[torch.Tensor]) -> None:
        self.module_boundary([None], tensors)
        for tensor in tensors:
            self.slices.read(tensor)
        self._samples_left -= 1
