"""The result of a run, and its stored form."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any, Callable

from gradleak.report import notebook, text
from gradleak.report.cause import Cause
from gradleak.report.finding import KINDS, Finding
from gradleak.report.memory import StepMemory
from gradleak.report.run import Run

FORMAT = 1
_LARGEST_FILE = 16 * 1024**2


@dataclass
class Report:
    """What a run found. `str()` gives every diagnosis, and how the run ended."""

    findings: list[Finding] = field(default_factory=list)
    """Worst first."""
    halted: bool = False
    checkpoint: str | None = None
    checkpoint_error: str | None = None
    steps: int = 0
    out_of_memory: tuple[str, ...] = ()
    """What is known about an out-of-memory error that ended the run, line by line."""
    history: dict[str, list[float | None]] = field(default_factory=dict, repr=False)
    """Columns of equal length: `step`, and one for each tag."""
    released: list[Finding] = field(default_factory=list)
    """Growth that was later freed. It never halts a run."""
    finished: bool = True
    """False while the run goes on, and in the file of a run that was killed."""
    memory: StepMemory | None = None
    """Where the memory of a step's peak goes."""
    error: str | None = None
    """What ended a run that failed or was killed, in a few words, such as `KeyError: 'x'` or `killed by SIGTERM`."""
    recovered: int = 0
    """The out-of-memory errors that the run caught, and went on from."""
    unchecked: tuple[str, ...] = ()
    """Why a leak may have gone unseen, each as a clause, such as `the run was too short`."""
    peak: dict[str, int] = field(default_factory=dict)
    """Bytes by device at the run's highest, with `"cpu"` for the host."""
    run: Run | None = None
    cause: Cause | None = None
    """Why the run ran out of memory or was killed."""
    largest_batch: int | None = None
    """The largest batch that would fit, or None where it cannot be told."""
    memory_snapshot: str | None = None
    """The path of torch's own memory snapshot, after a finding or an error on a GPU."""
    room: dict[str, int] = field(default_factory=dict)
    """Bytes by device that were left at the peak. Empty until the run has ended."""
    risks: list[Cause] = field(default_factory=list)
    """What the run is set up to do later, and has no room for."""

    def __str__(self) -> str:
        return text.whole(self)

    def _repr_html_(self) -> str:
        return notebook.render("report", self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def to_dict(self) -> dict[str, Any]:
        """What `report.json` holds, in JSON's own types."""
        return {
            "format": FORMAT,
            **_plain(self),
            "findings": [_plain(finding) for finding in self.findings],
            "released": [_plain(finding) for finding in self.released],
            "memory": self.memory and {name: copy.copy(value) for name, value in vars(self.memory).items()},
            "run": self.run and dataclasses.asdict(self.run),
            "cause": self.cause and dataclasses.asdict(self.cause),
            "risks": [dataclasses.asdict(risk) for risk in self.risks],
            "peak": dict(self.peak),
            "room": dict(self.room),
            "history": {name: list(column) for name, column in self.history.items()},
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a `report.json`, from a path or an fsspec URL.

        Raises:
            ValueError: If the file is cut off, foreign, oversized or from a newer release.
        """
        from fsspec.core import url_to_fs

        filesystem, inner = url_to_fs(os.fspath(path))
        with filesystem.open(inner, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        try:
            return parse_report(content)
        except ValueError as error:
            raise ValueError(text.printable(f"{os.fspath(path)}: {error}")) from None


def _plain(record: Report | Finding) -> dict[str, Any]:
    values = {item.name: getattr(record, item.name) for item in dataclasses.fields(record) if item.name[0] != "_"}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def parse_report(content: bytes) -> Report:
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"too large to be a gradleak report (over {_LARGEST_FILE // 1024**2} MiB)")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("not a gradleak report: it is cut off, empty or not JSON") from None
    if not isinstance(data, dict) or not _is_count(data.get("format")) or data["format"] < 1:
        raise ValueError("not a gradleak report: it has no format number")
    if data["format"] > FORMAT:
        raise ValueError(f"format {data['format']} is newer than this gradleak reads ({FORMAT}): upgrade gradleak")
    fields = _checked(data, _REPORT_FIELDS, _OPTIONAL_REPORT_FIELDS)
    for name in fields.keys() & {"findings", "released"}:
        fields[name] = [Finding(**_checked(item, _FINDING_FIELDS, _OPTIONAL_FINDING_FIELDS)) for item in fields[name]]
    if fields.get("memory") is not None:
        fields["memory"] = StepMemory(**_checked(fields["memory"], _MEMORY_FIELDS, {}))
    if fields.get("run") is not None:
        fields["run"] = Run(**_checked(fields["run"], _RUN_FIELDS, {}))
    if fields.get("cause") is not None:
        fields["cause"] = Cause(**_checked(fields["cause"], _CAUSE_FIELDS, {}))
    fields["risks"] = [Cause(**_checked(item, _CAUSE_FIELDS, {})) for item in fields.get("risks", ())]
    return Report(**fields)


_Check = Callable[[Any], bool]


def _checked(data: dict[str, Any], required: dict[str, _Check], optional: dict[str, _Check]) -> dict[str, Any]:
    checks = {**required, **{name: check for name, check in optional.items() if name in data}}
    for name, check in checks.items():
        if name not in data or not check(data[name]):
            raise ValueError(f"not a gradleak report: {name!r} is missing or has the wrong type")
    return {name: tuple(data[name]) if isinstance(data[name], list) else data[name] for name in checks}


def _is(kind: type) -> _Check:
    return lambda value: isinstance(value, kind)


def _or_none(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and _is_number(value)


def _is_bytes_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_count, value.values()))


def _is_text_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is(str), value.values()))


def _is_history(value: Any) -> bool:
    if not isinstance(value, dict) or not all(map(_list_of(_or_none(_is_number)), value.values())):
        return False
    steps = value.get("step", [])
    return None not in steps and all(len(column) == len(steps) for column in value.values())


_REPORT_FIELDS: dict[str, _Check] = {
    "findings": _list_of(_is(dict)),
    "halted": _is(bool),
    "checkpoint": _or_none(_is(str)),
    "checkpoint_error": _or_none(_is(str)),
    "steps": _is_count,
    "out_of_memory": _list_of(_is(str)),
    "history": _is_history,
}
_FINDING_FIELDS: dict[str, _Check] = {
    "kind": lambda value: value in KINDS,
    **dict.fromkeys(("culprit", "device", "phase", "fix", "summary"), _is(str)),
    **dict.fromkeys(("location", "source"), _or_none(_is(str))),
    **dict.fromkeys(("confirmed", "repaired"), _is(bool)),
    **dict.fromkeys(("bytes_per_step", "nodes_per_step"), _is_number),
    **dict.fromkeys(("chain", "notes"), _list_of(_is(str))),
    "step": _is_count,
    "ranks": _list_of(_is_count),
    "steps_to_oom": _or_none(_is_count),
    "seconds_to_oom": _or_none(_is_number),
}
# The first release of this format did not write these.
_OPTIONAL_REPORT_FIELDS: dict[str, _Check] = {
    "released": _list_of(_is(dict)),
    "finished": _is(bool),
    "memory": _or_none(_is(dict)),
    "error": _or_none(_is(str)),
    "recovered": _is_count,
    "unchecked": _list_of(_is(str)),
    "peak": lambda value: _is_bytes_by_name(value) and min(value.values(), default=0) >= 0,
    "room": _is_bytes_by_name,
    "risks": _list_of(_is(dict)),
    "run": _or_none(_is(dict)),
    "cause": _or_none(_is(dict)),
    "largest_batch": _or_none(_is_count),
    "memory_snapshot": _or_none(_is(str)),
}
_OPTIONAL_FINDING_FIELDS: dict[str, _Check] = {
    **dict.fromkeys(("began_at", "suspected_at", "measured_at"), _or_none(_is_count)),
    **dict.fromkeys(("callers", "other_lines"), _list_of(_is(str))),
    "fix_id": _is(str),
    "fixed_source": _or_none(_is(str)),
    "steps_left": _or_none(_is_count),
    "bytes_so_far": _is_number,
    "limit": _or_none(_is(str)),
    **dict.fromkeys(("is_released", "is_line_certain", "is_urgent", "is_minor"), _is(bool)),
}
_MEMORY_FIELDS: dict[str, _Check] = {"device": _is(str), "parts": _is_bytes_by_name, "by_module": _is_bytes_by_name}
_RUN_FIELDS: dict[str, _Check] = {"command": _is(str), "started": _is(str), "versions": _is_text_by_name}
_CAUSE_FIELDS: dict[str, _Check] = {"kind": _is(str), "device": _is(str), "is_certain": _is(bool), "facts": _is(dict)}
