"""Reads a config file as people save it, and refuses what YAML or LightningCLI would misread or explain badly."""

from __future__ import annotations

import codecs
import difflib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import yaml
from fsspec.core import url_to_fs

from gradleak.cli.errors import BadInput
from gradleak.integrations.lightning.callback import LeakMonitor

_LARGEST_FILE = 4 * 1024**2
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def checked_config(path: str) -> str:
    """What to give LightningCLI's `--config`: the path, or the file's text where it could not decode the file."""
    content = _read(path)
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    if encoding is None and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not {encoding or 'UTF-8'} text. Save it as UTF-8.") from None
    _check(path, text)
    return path if encoding in (None, "utf-8-sig") and "://" not in path else text


def _read(path: str) -> bytes:
    try:
        filesystem, inner = url_to_fs(path)
        with filesystem.open(inner, "rb") as file:
            content: bytes = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError, ImportError) as error:
        raise BadInput(f"cannot read the config file {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > _LARGEST_FILE:
        raise BadInput(f"{path} is too large to be a config file (over {_LARGEST_FILE // 1024**2} MiB).")
    return content


def _check(path: str, text: str) -> None:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None:
            raise BadInput(f"{path} is empty. It needs at least a `model:` or a `trainer:` section.")
        if not isinstance(root, yaml.MappingNode):
            raise BadInput(f"{path} must hold sections such as `model:` and `trainer:`, each at the start of a line.")
        _check_trainer(path, root)
        mappings = list(_mappings(root, set()))
        for mapping in mappings:
            _refuse_repeats(path, mapping)
        for mapping in mappings:
            _check_monitor(path, mapping)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        shown, problem = "".join(text.splitlines()[line : line + 1]), f"not valid YAML: {error.problem}"
        if "\t" in shown:
            problem = "YAML does not allow a tab here. Use spaces"
        elif error.context == "while scanning an alias":
            problem = "a value that starts with * needs quotes around it"
        raise BadInput(f"{path}, line {line + 1}: {problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None


def _check_trainer(path: str, root: yaml.MappingNode) -> None:
    for key, value in root.value:
        # Text is the path of another config file, and nothing is an empty section.
        if key.value == "trainer" and not value.tag.endswith((":map", ":str", ":null")):
            raise BadInput(f"{path}, line {key.start_mark.line + 1}: `trainer:` must hold lines like `max_epochs: 3`.")


def _mappings(node: yaml.Node, seen: set[int]) -> Iterator[yaml.MappingNode]:
    if id(node) in seen or isinstance(node, yaml.ScalarNode):
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        yield node
    for child in node.value:
        yield from _mappings(child[1] if isinstance(node, yaml.MappingNode) else child, seen)


def _refuse_repeats(path: str, mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                raise BadInput(f"{path}, line {line}: the key {key.value!r} is repeated from line {lines[key.value]}.")
            lines[key.value] = line


def _check_monitor(path: str, mapping: yaml.MappingNode) -> None:
    """LightningCLI would bury these errors in pages about Union subtypes."""
    entries = {key.value: value for key, value in mapping.value if isinstance(key, yaml.ScalarNode)}
    if "class_path" not in entries or not re.fullmatch(
        r"gradleak(\.\w+)*\.LeakMonitor", str(entries["class_path"].value)
    ):
        return
    where = f"{path}, line {mapping.start_mark.line + 1}"
    entry: dict[Any, Any] = yaml.SafeLoader("").construct_document(mapping)
    known = list(inspect.signature(LeakMonitor).parameters)
    for key in entry.keys() - {"class_path", "init_args", "dict_kwargs"}:
        raise BadInput(f"{where}: {key!r} is not a key of a callback. LeakMonitor's options go under `init_args:`.")
    arguments = entry.get("init_args") or {}
    if not isinstance(arguments, dict):
        raise BadInput(f"{where}: `init_args:` must hold lines such as `on_leak: stop`, and not {arguments!r}.")
    lines = (
        {key.value: key.start_mark.line + 1 for key, _ in entries["init_args"].value}
        if arguments and "init_args" in entries
        else {}
    )
    for key, value in arguments.items():
        where = f"{path}, line {lines.get(key, mapping.start_mark.line + 1)}"
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Its options are {', '.join(known)}."
            raise BadInput(f"{where}: LeakMonitor has no option {key!r}. {advice}")
        try:
            LeakMonitor(**{key: value})
        except ValueError as error:
            raise BadInput(f"{where}: {error}") from None
