import json
import os
import time
import weakref

import nbutils
import numpy as np
import peft
import pytest
import torch

from tests.helpers import python
from tests.results.samples import peft_result


def experiments(names, **config):
    return [nbutils.Experiment(name, {"seed": 0, **config}) for name in names]


def sweep(folder, listed, trouble=(), **options):
    """Returns the names that were trained, and the table."""
    called = []

    def train(experiment, device):
        called.append(experiment.name)
        if experiment.name in trouble:
            raise trouble[experiment.name]
        return {"test accuracy": 0.5}

    frame = nbutils.run_sweep(train, listed, folder, "cpu", **options)
    return "".join(called), frame


def test_a_run_is_stored_in_pefts_schema(tmp_path):
    def train(experiment, device):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        peft.get_peft_model(model, experiment.peft_config)
        experiment.train_config.clear()
        held = torch.ones(50_000_000, device=device)
        time.sleep(0.5)
        last = {"test accuracy": held[0] / 2, "train loss": np.float32("nan"), "train_time": 1.5}
        return [{"step": 1, "valid accuracy": 0.25}, last]

    config = {"seed": 3, "dtype": torch.float32, "optimizer_kwargs": {"lr": 0.01}}
    experiment = nbutils.Experiment("../LoRA: r/8", config, peft.LoraConfig(target_modules=["0"]))
    (run,) = nbutils.run_sweep(train, [experiment], tmp_path, "cpu").itertuples()
    assert (run.status, run.seed, run.test_accuracy, run.valid_accuracy) == ("success", 3, 0.5, 0.25)
    assert (run.experiment_name, run.peft_type, run.train_time) == ("../LoRA: r/8", "LORA", 1.5)
    assert np.isnan([run.train_loss, run.file_size]).all() and run.total_time > 0.5
    assert run.accelerator_memory_max >= run.accelerator_memory_reserved_99th > 180e6
    (file,) = tmp_path.iterdir()
    stored = json.loads(file.read_text(), parse_constant=pytest.fail)
    assert stored["format_version"] == 1 and "thread" in stored["meta_info"]["system_info"]["accelerator"]
    assert all(stored[section].keys() >= fields.keys() for section, fields in peft_result().items())
    nbutils.run_sweep(lambda *_: pytest.fail("it did not resume"), [experiment], tmp_path, "cpu")


def test_a_failure_is_recorded_and_the_rest_go_on(tmp_path, capsys):
    trouble = {"a": torch.OutOfMemoryError("no room"), "b": MemoryError()}
    called, frame = sweep(tmp_path, experiments("abc"), trouble)
    assert called == "abc" and list(frame.status) == ["failed", "failed", "success"]
    assert frame.error_msg[0] == "OutOfMemoryError: no room" and np.isnan(frame.test_accuracy[0])
    assert "a: failed with OutOfMemoryError: no room" in capsys.readouterr().out
    assert sweep(tmp_path, experiments("abc"), retry_failed=False)[0] == ""
    called, frame = sweep(tmp_path, experiments("abcd"))
    assert called == "dab" and set(frame.status) == {"success"}


def test_a_failed_runs_memory_is_free_for_the_next(tmp_path):
    models = []

    def train(experiment, device):
        alive = [model for model in models if model()]
        model = torch.nn.Linear(2, 2)
        model.cycle = [model]
        models.append(weakref.ref(model))
        return {"alive": len(alive), "quotient": 1 / "ab".index(experiment.name)}

    assert nbutils.run_sweep(train, experiments("ab"), tmp_path, "cpu").alive[1] == 0


def test_an_interrupted_sweep_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, experiments("abc"), {"b": KeyboardInterrupt()})
    assert list(nbutils.load_results(tmp_path).status) == ["success", "canceled"]
    assert sweep(tmp_path, experiments("abc"))[0] == "bc"


def test_a_run_that_kills_the_process_is_failed_and_goes_last(tmp_path):
    code = (
        "import os, sys, nbutils; runs = [nbutils.Experiment(name, {'seed': 0}) for name in 'abc'];"
        "nbutils.run_sweep(lambda run, _: os._exit(9) if run.name == 'b' else {}, runs, sys.argv[1], 'cpu')"
    )
    assert python("-c", code, tmp_path, env={"OMP_NUM_THREADS": str(torch.get_num_threads())}).returncode == 9
    frame = nbutils.load_results(tmp_path)
    assert list(frame.status) == ["success", "failed"] and "killed" in frame.error_msg[1]
    assert sweep(tmp_path, experiments("abc"))[0] == "cb"


def test_other_settings_or_hardware_are_other_runs(tmp_path, monkeypatch):
    assert sweep(tmp_path, experiments("aA"))[0] == "aA"
    assert sweep(tmp_path, experiments("a", steps=2))[0] == "a"
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    assert sweep(tmp_path, experiments("a"))[0] == "a"
    assert len(nbutils.load_results(tmp_path)) == 4


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError("No space left on device")

    sweep(tmp_path, experiments("a"), {"a": ValueError("first")})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        sweep(tmp_path, experiments("a"))
    assert len(os.listdir(tmp_path)) == 1 and "first" in nbutils.load_results(tmp_path).error_msg[0]


@pytest.mark.parametrize("returned", [None, 0.5, [], {"train_time": "long"}, {"model": object()}])
def test_what_cannot_be_stored_fails_that_run(tmp_path, returned):
    frame = nbutils.run_sweep(lambda *_: returned, experiments("a"), tmp_path, "cpu")
    assert frame.status[0] == "failed" and frame.error_msg[0].startswith(("TypeError", "ValueError"))


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([], "no experiments"),
        (experiments("aa"), "listed twice"),
        (["a"], "expected an nbutils.Experiment"),
        (experiments("a") + experiments("b", seed="one"), "'b'.*seed should be a number"),
        (experiments("a") + experiments("b", hook=print), "'b'.*cannot hold"),
    ],
)
def test_a_bad_list_is_refused_before_any_run(tmp_path, listed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(tmp_path, listed)
    assert not os.listdir(tmp_path)
