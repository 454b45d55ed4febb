"""`check_float16` and `repair_float16`. Each loads only the framework that its model needs."""

from collections.abc import Collection
from typing import Any

from nbutils.errors import briefly
from nbutils.extras import naming_missing_extra
from nbutils.float16.runtime import is_pytorch
from nbutils.float16.verdict import Float16Report
from nbutils.report import check_tolerance
from nbutils.store.names import Name, as_path


def _refuse(runtime: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise ValueError(f"{given[0]} has no meaning for a model that is checked as {runtime}")


@briefly()
def check_float16(
    model: Any,
    inputs: Any = None,
    *,
    tolerance: float = 0.05,
    runtime: str = "auto",
    keep_state: bool = False,
    keep_float32: Collection[str] = (),
) -> Float16Report:
    """Says whether a model will be right on a GPU in float16, and if not, why. Needs no GPU.

    `model` is a `torch.nn.Module`, an `ov.Model`, a file, a folder or a hub id. All but the first have their
    `inputs` made if none are given. `keep_state` makes an OpenVINO model's samples one sequence, and
    `keep_float32` names the modules that a PyTorch model keeps in float32.
    """
    check_tolerance(tolerance)
    if is_pytorch(model, runtime):
        _refuse("PyTorch", keep_state=keep_state)
        with naming_missing_extra("check_float16", "float16"):
            from nbutils.float16.modules import entry as modules

            return modules.check(modules.subject_of(model, inputs), tolerance, keep_float32)
    _refuse("OpenVINO", keep_float32=keep_float32)
    with naming_missing_extra("check_float16"):
        from nbutils.float16.graphs import entry as graphs
    return graphs.check(model, inputs, tolerance, keep_state)


@briefly()
def repair_float16(
    model: Any,
    inputs: Any = None,
    *,
    tolerance: float = 0.05,
    runtime: str = "auto",
    keep_state: bool = False,
    keep_float32: Collection[str] = (),
    unused: Collection[str] = (),
    save_to: Name | None = None,
    quiet: bool = False,
) -> Any:
    """A new model with the same function that is right in float16, or `RepairError`. Prints what changed.

    A PyTorch model has only its weights changed; `unused` names those that you never run.
    With `save_to`, it writes an .xml file or a folder, and returns that path.
    """
    check_tolerance(tolerance)
    target = None if save_to is None else as_path(save_to).absolute()
    if is_pytorch(model, runtime):
        _refuse("PyTorch", keep_state=keep_state)
        with naming_missing_extra("repair_float16", "float16"):
            from nbutils.float16.modules import entry as modules

            subject = modules.subject_of(model, inputs, target)
            result, summary = modules.repair(subject, tolerance, target, keep_float32, unused)
    else:
        _refuse("OpenVINO", keep_float32=keep_float32, unused=unused)
        with naming_missing_extra("repair_float16"):
            from nbutils.float16.graphs import entry as graphs
        result, summary = graphs.repair(model, inputs, tolerance, keep_state, target)
    if not quiet:
        print(summary)
    return target or result
