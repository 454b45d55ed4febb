"""The settings of one float16 check or repair, and what its back end must provide."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nbutils.errors import InputError
from nbutils.float16.report import CommandReport, Repair, Verdict
from nbutils.models.files import LeftOut
from nbutils.models.input_source import InputSource
from nbutils.report import check_tolerance

RUNTIMES = ("auto", "pytorch", "openvino")


@dataclass(frozen=True)
class Options:
    tolerance: float
    runtime: str = "auto"
    keep_state: bool = False
    keep_float32: Collection[str] = ()
    unused: Collection[str] = ()
    device: str | None = None
    needs_inputs: bool = False  # whether a single file is refused without the user's inputs

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)
        if self.runtime not in RUNTIMES:
            raise InputError(f"runtime must be 'auto', 'pytorch' or 'openvino', not {self.runtime!r}")

    def refuse(self, runtime: str, *names: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise InputError(f"{given[0]} has no meaning for a model that is checked as {runtime}")


class Backend(Protocol):
    """A model with its inputs. Its parts have names, and a model with one part has the empty name."""

    runtime: str
    method: str
    where: str
    saved_suffix: str
    inputs: dict[str, InputSource]

    def check(self, part: str) -> Verdict: ...

    def check_target(self, target: Path | None) -> None:
        """Refuses, before the long work, a repair that could not be saved there or returned."""

    def repair(self) -> dict[str, Repair]: ...

    def float32_change(self, part: str, repair: Repair, saved: Path | None) -> float:
        """The error against the original in float32, of the saved model if there is one."""

    def save(
        self, repairs: dict[str, Repair], target: Path, verify: Callable[[Path], None]
    ) -> list[LeftOut]: ...

    def diagnose(self, report: CommandReport) -> CommandReport:
        """Adds what only the command shows."""

    def compare_on_device(self, repairs: Mapping[str, Repair]) -> Any: ...
