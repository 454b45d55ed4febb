"""Runs experiments one by one, and keeps a file for each."""

import copy
import gc
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from nbutils.pytorch.devices import torch_device
from nbutils.pytorch.measuring import measure_reserve
from nbutils.report import plain
from nbutils.results import record
from nbutils.results.load import load_results
from nbutils.results.schema import comparable, fingerprint, to_row
from nbutils.store.names import Name, as_path
from nbutils.store.writing import write_whole


@dataclass(frozen=True)
class Experiment:
    """One run. The table takes `model_id`, `dataset_id`, `seed` and `optimizer_kwargs` from its config."""

    name: str
    train_config: dict[str, Any] = field(default_factory=dict)
    peft_config: Any = None


Train = Callable[[Experiment, torch.device], Any]


def _run_info(experiment: Experiment) -> dict[str, Any]:
    if not isinstance(experiment, Experiment):
        raise TypeError(f"expected an nbutils.Experiment, not {experiment!r:.60}")
    configs = {"train_config": experiment.train_config, "peft_config": experiment.peft_config}
    try:
        run_info = plain({"experiment_name": experiment.name, **configs})
        to_row({"run_info": run_info, "train_info": {}})  # what is written must load
    except (TypeError, ValueError) as error:
        raise type(error)(f"experiment {experiment.name!r}: {error}") from None
    return run_info


def _file_name(run_info: dict[str, Any], accelerator: str) -> str:
    name = run_info["experiment_name"]
    key = fingerprint(name, run_info["train_config"], comparable(run_info["peft_config"]), accelerator)
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60].strip('-') or 'run'}--{key}.json"


def _write(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def _run(
    train: Train, experiment: Experiment, device: torch.device, path: Path, content: dict[str, Any]
) -> None:
    _write(path, content)
    gc.collect()  # an earlier run's model may be caught in a cycle
    history: list[int] = []
    cost, run_info, train_info = None, content["run_info"], content["train_info"]
    try:
        with measure_reserve(device, history) as cost:
            returned = train(copy.deepcopy(experiment), device)  # peft edits the config that it is given
        outcome = record.outcome(returned)
        to_row(content | {"train_info": outcome})
        train_info |= outcome | {"status": "success"}
        run_info["error_msg"] = ""
    except KeyboardInterrupt:
        train_info["status"], run_info["error_msg"] = "canceled", "interrupted"
        raise
    except Exception as error:
        run_info["error_msg"] = f"{type(error).__name__}: {error}"
    finally:
        if cost:
            run_info["total_time"] = cost.seconds
            train_info |= record.memory(cost, history)
        _write(path, content)


def run_sweep(
    train: Train,
    experiments: Iterable[Experiment],
    folder: Name,
    device: str | torch.device = "auto",
    *,
    retry_failed: bool = True,
    progress: bool = True,
) -> pd.DataFrame:
    """Calls `train(experiment, device)` for each one that `folder` lacks, and returns the table of them all.

    `train` returns a dict of metrics, or a list of them by step. If it raises, the run is recorded as failed.
    """
    device, folder = torch_device(device), as_path(folder)
    if not callable(train):
        raise TypeError(f"train must be a function, not {train!r:.60}")
    accelerator = record.hardware(device)
    runs = {}
    for experiment in experiments:
        run_info = _run_info(experiment)
        if (path := folder / _file_name(run_info, accelerator)) in runs:
            raise ValueError(f"experiment {experiment.name!r} is listed twice with the same settings")
        runs[path] = experiment, run_info
    if not runs:
        raise ValueError("there are no experiments to run")
    stored = [path for path in runs if path.exists()]
    status = dict(zip(stored, load_results(*stored)["status"], strict=True)) if stored else {}
    fresh = [path for path in runs if status.get(path, "canceled") == "canceled"]
    # Failed runs go last: one that kills the process must not hold up the rest again.
    waiting = fresh + [path for path in stored if retry_failed and status[path] == "failed"]
    if progress and len(waiting) < len(runs):
        print(f"{len(runs) - len(waiting)} of {len(runs)} runs are already in {folder}.")
    for number, path in enumerate(waiting, 1):
        experiment, run_info = runs[path]
        if progress:
            print(f"Run {number} of {len(waiting)}, {experiment.name}: ", end="", flush=True)
        _run(train, experiment, device, path, content := record.started(run_info, accelerator))
        error, seconds = content["run_info"]["error_msg"], content["run_info"]["total_time"]
        if progress:
            print(f"failed with {error.splitlines()[0]}" if error else f"{seconds:.1f} s", flush=True)
    return load_results(*runs)
