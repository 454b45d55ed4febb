"""A baseline file lists accepted findings by the text of their statements, so that the lines may move."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from nbutils.audit.script.report import ScriptReport
from nbutils.errors import InputError
from nbutils.report import counted
from nbutils.store.writing import atomic_write_bytes, check_new

_VERSION = 1
_MAX_GROWTH = 1.25  # of an accepted rate, which may depend on the data
_FIELDS = ("kind", "operation", "source", "library_source")


@dataclass(frozen=True, order=True)
class Accepted:
    per_step: float
    key: tuple[str, ...]


def _key(fields: dict[str, str]) -> tuple[str, ...]:
    return tuple(str(fields[name]) for name in _FIELDS)


def read_baseline(file: Path) -> list[Accepted] | None:
    """None if it is yet to be written."""
    if not os.path.lexists(file):
        check_new(file)
        return None
    try:
        stored = json.loads(file.read_bytes())
        version = stored["format_version"]
        if version == _VERSION:
            return sorted(Accepted(float(one["per_step"]), _key(one)) for one in stored["accepted"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{file} is not a baseline ({cause}); name a file that does not exist to record one"
        ) from None
    raise InputError(
        f"{file} has format_version {version}, and this release reads {_VERSION}: update nbutils"
    )


def record(report: ScriptReport, file: Path) -> ScriptReport:
    accepted = [{name: getattr(one, name) for name in (*_FIELDS, "per_step")} for one in report.findings]
    text = json.dumps({"format_version": _VERSION, "accepted": accepted}, indent=2)
    check_new(file)
    atomic_write_bytes(file, f"{text}\n".encode())
    findings = [replace(finding, accepted=True) for finding in report.findings]
    said = f"{file} did not exist, so nothing was compared. It now accepts these findings: commit it"
    return replace(report, findings=findings, baseline=said, shows_accepted=True)


def compare(report: ScriptReport, accepted: list[Accepted], file: Path) -> ScriptReport:
    """An entry accepts one finding, at about its rate. How often a line recompiles depends on the data."""
    unused, findings = list(accepted), []
    for finding in report.findings:
        rate = 0 if finding.kind == "recompilation" else (finding.per_step - 1 / report.steps) / _MAX_GROWTH
        if match := next(
            (one for one in unused if one.key == _key(vars(finding)) and rate <= one.per_step), None
        ):
            unused.remove(match)
        findings.append(replace(finding, accepted=match is not None))
    said = f"{file} accepts {counted(len(accepted) - len(unused), 'finding')}"
    if unused:
        said += f", and lists {len(unused)} more, now gone or more frequent. Delete it to record it again"
    return replace(report, findings=findings, baseline=said)
