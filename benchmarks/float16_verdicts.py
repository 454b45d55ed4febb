"""The float16 verdict against a GPU's real result, and each repair on that GPU. It times nothing.

Usage: python -m tools.software_gpu python -m benchmarks.float16_verdicts cases | FIRST LAST | NAME...
FIRST and LAST are seeds of random graphs, and a NAME is a hub id or a folder.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import nbutils
import openvino as ov
from nbutils.float16.openvino.backend import OpenVINOBackend
from nbutils.float16.options import Options
from nbutils.float16.runtime import open_backend
from nbutils.report import TOLERANCE, percent

from tests.float16.cases import CASES, converted
from tests.float16.random_graphs import random_graph


def subjects(arguments: list[str]) -> Iterator[tuple[Any, ...]]:
    if arguments == ["cases"]:
        yield from ((name, *converted(name), False) for name in CASES)
    elif arguments[0].isdigit():
        seeds = range(int(arguments[0]), int(arguments[-1]) + 1)
        yield from ((seed, *random_graph(seed), False) for seed in seeds)
    else:
        for name in arguments:
            backend = open_backend(name, None, Options(TOLERANCE, "openvino"))
            assert isinstance(backend, OpenVINOBackend)
            for role, part in backend.parts.items():
                yield f"{name} {role}", part.model, part.samples, part.keep_state


def is_right_in_float32(model: ov.Model, inputs: Any) -> bool:
    return nbutils.compare_to_cpu(model, inputs, "GPU", {"GPU": nbutils.FLOAT32}).ok


def trial(model: ov.Model, inputs: Any, keep_state: bool) -> tuple[list[str], str]:
    """What happened, and the figures."""
    verdict = nbutils.check_float16(model, inputs, keep_state=keep_state)
    real = nbutils.compare_to_cpu(model, inputs, "GPU", keep_state=keep_state)
    outcomes = {(True, True): "right", (False, False): "flagged", (True, False): "MISSED"}
    events = [outcomes.get((verdict.ok, real.ok), "false alarm")]
    if verdict.status == "inconclusive":
        events = [f"inconclusive, and {'right' if real.ok else 'wrong'} on the GPU"]
    if events == ["MISSED"] and not is_right_in_float32(model, inputs):
        events = ["wrong in float32 too"]
    figures = f"emulated {percent(verdict.relative_error)}, GPU {percent(real.relative_error)}"
    if not verdict.ok:
        try:
            repaired = nbutils.repair_float16(model, inputs, keep_state=keep_state, quiet=True)
        except nbutils.RepairError:
            return [*events, "refused"], figures
        after = nbutils.compare_to_cpu(repaired, inputs, "GPU", keep_state=keep_state)
        is_precision = after.ok or is_right_in_float32(repaired, inputs)
        events.append("repaired" if after.ok else "STILL WRONG" if is_precision else "wrong in float32 too")
        figures += f", repaired {percent(after.relative_error)}"
    return events, figures


def main(arguments: list[str]) -> None:
    counts: Counter[str] = Counter()
    for name, *subject in subjects(arguments):
        try:
            events, figures = trial(*subject)
        except ValueError:
            events, figures = ["not finite in float32"], ""
        except RuntimeError:
            events, figures = ["the plugin cannot compile it"], ""
        counts.update(events)
        print(name, *events, figures, sep=" | ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
