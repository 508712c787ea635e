"""The command from its arguments to its exit status."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from gradleak.cli.errors import HALTED, BadInput
from gradleak.cli.run.collector import Collector
from gradleak.cli.run.killed import MemoryWatch, describe_end, signal_of
from gradleak.cli.run.process import TargetProcess
from gradleak.cli.run.target import command_for
from gradleak.faults import Faults
from gradleak.integrations.launcher.settings import Settings
from gradleak.options import Options

_MODES = ("warn", "stop", "raise")
_POLL_SECONDS = 1.0
_USAGE = "gradleak run [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"


def run(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(_with_module_as_target(words))
    options, command = _options(arguments), command_for(arguments.target)
    folder = _made_folder(arguments.dir)
    with tempfile.TemporaryDirectory(prefix="gradleak-") as scratch:
        return _watch(command, Settings(options, folder, scratch, os.getpid()))


def _watch(command: list[str], settings: Settings) -> int:
    faults, memory, collector = Faults(), MemoryWatch(), Collector(settings)
    try:
        collector.begin()
    except OSError as error:
        raise _unwritable(settings.folder, error) from None
    with TargetProcess(command, settings.environment()) as target:
        while (status := target.wait(_POLL_SECONDS)) is None:
            faults.run("reading the target's memory", memory.sample, target.pid)
            faults.run("merging the reports", collector.update)
            faults.run("ending the other ranks", target.end_descendants, collector.ranks_left_waiting())
    faults.attempt("merging the reports", collector.read)
    report = collector.report()
    is_killed = signal_of(status, report.finished) is not None
    # Workers that a pool has ended never finish their reports, which says nothing against a target that succeeded.
    report = replace(report, finished=report.halted or status == 0 or (report.finished and not is_killed))
    faults.attempt("writing the report", collector.end, report, [] if report.finished else describe_end(status, memory))
    return HALTED if report.halted else status if status >= 0 else 128 - status


def _parser() -> argparse.ArgumentParser:
    description = "Watch a script, a module, or any command that starts Python, with no change to it."
    parser = argparse.ArgumentParser("gradleak run", _USAGE, description, allow_abbrev=False)
    add = parser.add_argument
    add("--on-leak", choices=_MODES, default="warn", help="what a confirmed leak does (default: %(default)s)")
    add("--patience", type=int, default=100, metavar="N", help="steps of growth before it is suspected (default: 100)")
    add("--max-growth", metavar="SIZE", help="the budget, such as 2GiB (default: most of the free memory)")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="a culprit that is meant to grow; repeatable")
    add("--repair", action="store_true", help="break Function cycles after each step")
    add("--dir", default="gradleak", metavar="FOLDER", help="for the report and the charts (default: %(default)s)")
    add("target", nargs=argparse.REMAINDER, help="what to run. All that follows it is its own")
    return parser


def _with_module_as_target(words: Sequence[str]) -> list[str]:
    """argparse would take `-m` for an option, and go on to read the module's options as ours."""
    index = 0
    while index < len(words) and words[index].startswith("--") and words[index] != "--":
        index += 1 if "=" in words[index] or words[index] in ("--repair", "--help") else 2
    is_module = index < len(words) and words[index].startswith("-m")
    return [*words[:index], *["--"] * is_module, *words[index:]]


def _options(arguments: argparse.Namespace) -> Options:
    given = {name: getattr(arguments, name) for name in ("on_leak", "patience", "max_growth", "ignore", "repair")}
    try:
        return Options.checked(_MODES, **given, log_every_n_steps=None, dirpath=None)
    except ValueError as error:
        name, _, reason = str(error).partition("=")
        raise BadInput(f"--{name.replace('_', '-')} {reason.replace('None, ', '')}") from None


def _made_folder(given: str) -> str:
    if "://" in given or not given.strip():
        raise BadInput(f"--dir {given!r} is not allowed: it must be a folder on this machine.")
    folder = os.path.abspath(os.path.expanduser(given))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return folder


def _unwritable(folder: str, error: OSError) -> BadInput:
    return BadInput(f"cannot write to {folder}: {error.strerror}. Choose another folder with --dir.")
