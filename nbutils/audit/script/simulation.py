"""Sends every absent accelerator to the stand-in, in all of a script's threads and workers."""

import multiprocessing.spawn
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from nbutils.audit.locations import Locator
from nbutils.audit.patching import intercept
from nbutils.audit.placement import stand_in
from nbutils.audit.placement.copies import ExplicitCopies
from nbutils.audit.placement.device_alias import DeviceAlias
from nbutils.audit.placement.recorder import Recorder
from nbutils.audit.script.backends import simulate_backends
from nbutils.audit.script.device_arguments import translate_device_arguments
from nbutils.audit.script.habana import HabanaFinder
from nbutils.pytorch.devices import ACCELERATORS, device_count
from nbutils.torch_internals import function_modes_in_backward

_worker_cleanup = ExitStack()


class StandInRecorder(Recorder):
    """It runs the stand-in's kernels itself, because a second mode would double the cost."""

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return stand_in.run(op, args, kwargs)


def _simulate_in_worker() -> None:
    recorder = StandInRecorder(Locator())
    recorder.is_recording = False
    simulate(recorder, _worker_cleanup)


class _InWorker:
    """On Windows and macOS, a DataLoader's worker imports the script again, after it has unpickled this."""

    def __reduce__(self) -> tuple:
        return _simulate_in_worker, ()


def _run_uncompiled(recorder: Recorder, cleanup: ExitStack) -> None:
    def compile_nothing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder.note_unseen("what torch.compile makes of the code, which ran uncompiled")
        return original(*args, backend="eager")  # "hpu_backend" may be unknown here

    cleanup.enter_context(torch.compiler.set_stance("force_eager"))
    intercept(torch, "compile", compile_nothing, cleanup)


def simulate(recorder: Recorder, cleanup: ExitStack) -> DeviceAlias:
    present = [kind for kind in ACCELERATORS if device_count(kind)]
    alias = DeviceAlias(set(ACCELERATORS) - set(present))

    @contextmanager
    def modes() -> Iterator[None]:
        with recorder, ExplicitCopies(recorder), alias:
            yield

    def start_in_modes(start: Callable[..., None], thread: threading.Thread) -> None:
        thread.run = modes()(thread.run)  # type: ignore[method-assign]
        start(thread)

    _run_uncompiled(recorder, cleanup)  # first, since it imports code that inspects the back ends
    simulate_backends(present, cleanup)
    translate_device_arguments(alias, cleanup)
    alias.patch_torch(cleanup)
    recorder.watch_waits(cleanup)
    sys.meta_path.append(HabanaFinder())
    intercept(threading.Thread, "start", start_in_modes, cleanup)
    intercept(
        multiprocessing.spawn,
        "get_preparation_data",
        lambda get, name: get(name) | {"nbutils": _InWorker()},
        cleanup,
    )
    stand_in.mark_audit_running(cleanup)
    cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))  # or backward has no frames
    cleanup.enter_context(modes())
    cleanup.enter_context(function_modes_in_backward())
    return alias
