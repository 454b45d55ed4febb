import sys
import threading

import numpy as np
import pytest
import torch
from nbutils.kernels import threads
from nbutils.kernels.jit import start_job, take_tasks

from tests.helpers import python

JOB = np.dtype([("tasks", np.int64), ("failing", np.int64)])


@pytest.fixture(params=["openmp", "python"])
def two_threads(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_each_task_runs_once(two_threads):
    done = []
    threads.run_tasks(done.append, range(0, 3000, 3), 2)
    assert sorted(done) == list(range(0, 3000, 3))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_exception_on_another_thread_is_raised(two_threads, error):
    caller, both_started = threading.get_ident(), threading.Barrier(2, timeout=30)

    def task(_):
        both_started.wait()
        if threading.get_ident() != caller:
            raise error

    with pytest.raises(error):
        threads.run_tasks(task, range(2), 2)


def fail_in_one_task(argument):
    counters, job = start_job(argument, JOB)
    for task in take_tasks(counters, job.tasks):
        if task == job.failing:
            raise MemoryError


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [1, 2])
def test_an_exception_in_a_compiled_kernel_is_reported(two_threads, count):
    threads.run_job(fail_in_one_task, "int8", JOB, (100, -1), count)
    with pytest.raises(RuntimeError, match="a numba kernel failed"):
        threads.run_job(fail_in_one_task, "int8", JOB, (100, 50), count)


AFTER_A_FORK = """
import os, signal, sys, nbutils, torch
torch.set_num_threads(2)
weight, x = torch.randn(2048, 2048), torch.randn(1, 2048)
weight.abs()  # starts OpenMP's threads

def run():
    product = nbutils.quantized_linear(x, nbutils.quantize(weight))
    normalized = nbutils.group_norm(weight[None], 4)
    os.write(1, f"{product.numpy().sum():.2f},{normalized.numpy().max():.3f} ".encode())

if sys.argv[1] == "parent":
    run()
if not os.fork():
    signal.alarm(120)
    run()
    os._exit(0)
os.wait()
if sys.argv[1] == "child":
    run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="this is about GNU OpenMP")
@pytest.mark.parametrize("first", ["parent", "child"])
def test_the_kernels_run_after_a_fork(first):
    result = python("-c", AFTER_A_FORK, first)
    outputs = result.stdout.split()
    assert len(outputs) == 2 and outputs[0] == outputs[1], result.stderr
