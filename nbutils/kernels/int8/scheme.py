"""The quantization settings that all back ends share: bits, group size and layout."""

from dataclasses import dataclass
from numbers import Integral

from nbutils.errors import InputError

# Adding this and truncating rounds half away from zero. Adding 0.5 would also carry 0.49999997 up to 1.
ALMOST_HALF = 0.5 - 2**-25
TILE = 64  # inputs that the sm80 layout keeps together


@dataclass(frozen=True)
class Scheme:
    bits: int = 8
    group_size: int | None = None
    layout: str = "plain"  # or sm70, sm80
    float32_scale: bool = False  # otherwise the scale has the weight's dtype
    may_clip: bool = False  # as PaddlePaddle does, when a tiny scale rounds down

    def __post_init__(self) -> None:
        if not _is_integer(self.bits) or self.bits not in (4, 8):
            raise InputError(f"bits must be 8 or 4, not {self.bits!r}")
        if self.group_size is not None and not (_is_integer(self.group_size) and self.group_size > 0):
            raise InputError(
                "group_size must be a positive integer, or None for one scale per channel, "
                f"not {self.group_size!r}"
            )
        # JSON and the kernel compilers treat NumPy's integers as different types.
        object.__setattr__(self, "bits", int(self.bits))
        object.__setattr__(self, "group_size", self.group_size and int(self.group_size))

    @property
    def top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def width(self, inputs: int) -> int:
        """How many of a channel's inputs share a scale."""
        return max(1, min(self.group_size or inputs, inputs))

    def groups(self, inputs: int) -> int:
        return 1 if self.group_size is None else -(-inputs // self.group_size)

    def stored_rows(self, outputs: int) -> int:
        """The plain layout gives each value a byte, whatever its bits."""
        return outputs if self.layout == "plain" else outputs * self.bits // 8


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
