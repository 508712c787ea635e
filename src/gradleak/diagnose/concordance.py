"""Looks up the statements that have a word in them, and parses each file once."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable

from gradleak.diagnose import source
from gradleak.diagnose.source import Site

# About half a second of parsing.
_MOST_CHARACTERS = 1_000_000


class Concordance:
    def __init__(self, files: Iterable[str]) -> None:
        self.is_partial = False
        """Whether a file that has a word was left unread."""
        self._files = files
        self._texts: dict[str, str] = {}
        self._by_line: dict[str, dict[int, list[Site]]] = {}
        self._characters = 0

    def sites(self, word: str, first: Iterable[str] = ()) -> list[Site]:
        """In the files `first`, and then in all others."""
        return self.sites_in(word, (*first, *self._files))

    def sites_in(self, word: str, files: Iterable[str]) -> list[Site]:
        pattern = re.compile(rf"{re.escape(word)}\b")
        found: dict[int, Site] = {}
        for file in list(dict.fromkeys(files))[: source.MOST_FILES]:
            text, line, position = self._text(file), 1, 0
            for match in pattern.finditer(text):
                start = match.start()
                if not text[start - 1 : start].isidentifier():
                    line, position = line + text.count("\n", position, start), start
                    found.update((id(site), site) for site in self._index(file).get(line, ()))
        return list(found.values())

    def at(self, file: str, line: int) -> list[Site]:
        return self._index(file).get(line, [])

    def _text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = source.text_of(file)
        return self._texts[file]

    def _index(self, file: str) -> dict[int, list[Site]]:
        if file not in self._by_line:
            if self._characters > _MOST_CHARACTERS:
                self.is_partial = True
                return {}
            self._characters += len(self._text(file))
            by_line = self._by_line[file] = defaultdict(list)
            for site in source.parse(file, self._text(file)):
                for line in _own_lines(site.node):
                    by_line[line].append(site)
        return self._by_line[file]


def _own_lines(node: ast.stmt) -> range:
    body = getattr(node, "body", None)
    last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
    return range(node.lineno, last + 1)
