"""What was run, when, and with which libraries. Reports get attached to bugs, so secrets are taken out here."""

from __future__ import annotations

import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from types import ModuleType

from gradleak.faults import suppress

HIDDEN = "***"
# `--max_tokens` and `--tokenizer` are no secrets, so these must end a word of the name.
_SECRET_NAME = re.compile(
    r"(token|secrets?|passw(or)?d|passphrase|credentials?|authorization|cookie|(api|access|private)key"
    r"|(?<![a-z])(key|pass|pwd?|auth|pat|sig|signature|dsn|webhook))(?![a-z])"
)
_VALUE = r"""(?P<secret>"[^"]*"|'[^']*'|[^\s&;,'"]+)"""
_NAMED_VALUE = re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?\s*[=:]\s*(?:Bearer |Basic )?{_VALUE})""")
_OPTION_VALUE = re.compile(rf"(?<![\w.-])(?=(?P<name>--?[\w.-]+)\s+(?!--){_VALUE})")
_SECRET_VALUES = (
    re.compile(r"://[^/\s:@]*:(?P<secret>[^\s/]*|[^\s@]*)@"),
    re.compile(r"https?://(?P<secret>[^/\s:@]{16,})@"),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]+)"),
    re.compile(
        r"(?<![A-Za-z0-9])(?P<secret>hf_[A-Za-z0-9]{12,}|(sk-|glpat-|xox[a-z]-|github_pat_|gh[opsur]_|wandb_v1_)[\w-]{8,}"
        r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
    ),
)
# A shorter value, such as `1`, turns up in any text by chance.
_SHORTEST_SEARCHED = 6
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PIP_NAMES = {"PIL": "pillow", "cv2": "opencv-python", "sklearn": "scikit-learn", "yaml": "pyyaml"}


@dataclass(frozen=True)
class Run:
    command: str
    """As a shell would take it. Values that look secret are hidden."""
    started: str
    """ISO 8601, with the offset from UTC."""
    versions: dict[str, str]
    """Of Python and of the libraries that the run had loaded, by the names that pip knows."""


def describe_run(argv: Sequence[str] | None = None) -> Run:
    """A run that starts now, by default of this process's own command. Its versions are yet to be filled in."""
    words = own_command() if argv is None else argv
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    return Run(shlex.join(hide_in_command(words)), started, {})


def own_command() -> list[str]:
    return list(getattr(sys, "orig_argv", None) or [sys.executable or "python", *getattr(sys, "argv", ())])


def hide_in_command(argv: Sequence[str]) -> list[str]:
    secrets = secrets_of(argv)
    words = []
    for before, word in zip(["", *argv], argv):
        if _is_value_of_secret_option(before, word):
            words.append(HIDDEN)
        elif value := _assigned_secret(word):
            words.append(word.removesuffix(value) + HIDDEN)
        else:
            words.append(hide(word, secrets))
    return words


def hide_in_text(text: str, argv: Sequence[str] | None = None) -> str:
    """Hides what looks secret, and the secrets of the command, which an error's message may repeat."""
    return hide(text, secrets_of(own_command() if argv is None else argv))


def hide(text: str, secrets: Sequence[str]) -> str:
    """For many texts, so that a command with thousands of words is searched only once."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    pieces = []
    position = 0
    for start, end in sorted(_secret_spans(text)):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def secrets_of(argv: Sequence[str]) -> list[str]:
    """Longest first, as one may be a part of another."""
    secrets = []
    for before, word in zip(["", *argv], argv):
        secrets.append(word if _is_value_of_secret_option(before, word) else _assigned_secret(word))
        secrets += [word[start:end].strip("'\"") for start, end in _secret_spans(word)]
    searched = {secret for secret in secrets if len(secret) >= _SHORTEST_SEARCHED}
    return sorted(searched, key=lambda secret: (-len(secret), secret))


def _is_secret_name(name: str) -> bool:
    if name.endswith("Error"):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return _SECRET_NAME.search(words.lower()) is not None


def _is_value_of_secret_option(option: str, word: str) -> bool:
    return bool(re.fullmatch(r"--?[\w.-]+", option)) and _is_secret_name(option) and not word.startswith("--")


def _assigned_secret(word: str) -> str:
    """The value in `--token=x` or `KEY=x`, whatever characters it has. Empty if the word is no such thing."""
    name, _, value = word.partition("=")
    return value if re.fullmatch(r"[\w.+-]+", name) and _is_secret_name(name) else ""


def _secret_spans(text: str) -> list[tuple[int, int]]:
    """One word of a command can be a whole script, a URL or JSON."""
    named = [match for pattern in (_NAMED_VALUE, _OPTION_VALUE) for match in pattern.finditer(text)]
    matches = [match for match in named if _is_secret_name(match["name"])]
    matches += [match for pattern in _SECRET_VALUES for match in pattern.finditer(text)]
    return [match.span("secret") for match in matches]


def loaded_versions() -> dict[str, str]:
    """Imports nothing, and wakes no lazy module."""
    versions = {}
    for name, module in sys.modules.copy().items():
        if "." in name or name.startswith("_") or not issubclass(type(module), ModuleType):
            continue
        pip_name = _PIP_NAMES.get(name, name).lower().replace("_", "-")
        if version := _version_of(pip_name, object.__getattribute__(module, "__dict__")):
            versions[pip_name] = version
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def _version_of(pip_name: str, variables: dict[str, object]) -> str | None:
    file = variables.get("__file__")
    if not isinstance(file, str):
        return None
    folder = os.path.dirname(file)
    if os.path.basename(file).startswith("__init__."):
        folder = os.path.dirname(folder)
    if folder == _STANDARD_LIBRARY or os.path.basename(folder) == "lib-dynload":
        return None
    version = variables.get("__version__")
    return str(version) if isinstance(version, str) else _installed_in(folder).get(pip_name)


@cache
def _installed_in(folder: str) -> dict[str, str]:
    """`importlib.metadata` takes milliseconds for each library, and the names of these folders say as much."""
    versions = {}
    with suppress(OSError):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                versions[name.lower().replace("_", "-")] = version
    return versions
