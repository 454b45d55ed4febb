"""`check_float16` and `repair_float16`. Each loads only the framework that its model needs."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nbutils.errors import InputError
from nbutils.extras import explain_missing_extra
from nbutils.float16.report import Float16Report
from nbutils.float16.runtime import is_file, is_pytorch
from nbutils.report import check_tolerance, say
from nbutils.store.names import Name, as_path
from nbutils.store.writing import check_new, free_name


def _refuse(runtime: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise InputError(f"{given[0]} has no meaning for a model that is checked as {runtime}")


def _named_after(model: Any, folder: Path, as_pytorch: bool) -> Path:
    """A free name in `folder`: that of an .xml file for a single OpenVINO model, and else of a folder."""
    if isinstance(model, str | os.PathLike):
        path, is_single = as_path(model).absolute(), is_file(model)
        stem = path.stem if is_single else path.name
    else:
        stem, is_single = type(model).__name__, not as_pytorch
    check_new(target := free_name(folder, stem, (".xml" if is_single else "")))
    folder.mkdir(parents=True, exist_ok=True)
    return target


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
        with explain_missing_extra("check_float16", "float16"):
            from nbutils.float16.pytorch import backend as modules

            return modules.check(modules.subject_of(model, inputs), tolerance, keep_float32)
    _refuse("OpenVINO", keep_float32=keep_float32)
    with explain_missing_extra("check_float16"):
        from nbutils.float16.openvino import backend as graphs
    return graphs.check(model, inputs, tolerance, keep_state)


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
    save_in: Name | None = None,
    quiet: bool = False,
) -> Any:
    """A new model with the same function that is right in float16, or `RepairError`. Prints what changed.

    A PyTorch model has only its weights changed; `unused` names those that you never run.
    With `save_to`, it writes an .xml file or a folder, and returns that path. `save_in` does the same
    under a free name in that folder.
    """
    check_tolerance(tolerance)
    if save_to is not None and save_in is not None:
        raise InputError("give save_to or save_in, not both")
    as_pytorch, target = is_pytorch(model, runtime), None if save_to is None else as_path(save_to).absolute()
    if save_in is not None:
        target = _named_after(model, as_path(save_in).absolute(), as_pytorch)
    if as_pytorch:
        _refuse("PyTorch", keep_state=keep_state)
        with explain_missing_extra("repair_float16", "float16"):
            from nbutils.float16.pytorch import backend as modules

            subject = modules.subject_of(model, inputs, target)
            result, summary = modules.repair(subject, tolerance, target, keep_float32, unused)
    else:
        _refuse("OpenVINO", keep_float32=keep_float32, unused=unused)
        with explain_missing_extra("repair_float16"):
            from nbutils.float16.openvino import backend as graphs
        result, summary = graphs.repair(model, inputs, tolerance, keep_state, target)
    if not quiet:
        say(summary + (f"\nSaved as {target}" if target else ""))
    return target or result
