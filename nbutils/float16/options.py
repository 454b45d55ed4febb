"""The settings of one float16 check or repair."""

from collections.abc import Collection
from dataclasses import dataclass

from nbutils.errors import InputError, InputTypeError
from nbutils.report import Metric, check_tolerance

RUNTIMES = ("auto", "pytorch", "openvino")


@dataclass(frozen=True)
class Options:
    tolerance: float
    runtime: str = "auto"
    keep_state: bool = False
    keep_float32: Collection[str] = ()
    unused: Collection[str] = ()
    metric: Metric | None = None
    device: str | None = None
    needs_inputs: bool = False  # whether a single file is refused without the user's inputs

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)
        if not (self.metric is None or callable(self.metric)):
            raise InputTypeError(f"metric must be a function of two arrays, not {self.metric!r}")
        if self.runtime not in RUNTIMES:
            raise InputError(f"runtime must be 'auto', 'pytorch' or 'openvino', not {self.runtime!r}")

    def refuse(self, runtime: str, *names: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise InputError(f"{given[0]} has no meaning for a model that is checked as {runtime}")
