"""A small search of compiled code for a name, for lines that cannot be watched as they run."""

from __future__ import annotations

import dis
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from gradleak.trace.lines import Line, Origin

CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_START_OF_CLASS_BODY = ("__name__", "__module__", "__qualname__")
_ADDS = frozenset(
    {"append", "appendleft", "extend", "add", "insert", "update", "set", "setdefault", "put", "write", "[]="}
)
_EMPTIES = frozenset({"clear", "reset", "pop", "popleft", "popitem", "discard", "del []"})
_OPERATIONS = {
    "RETURN_VALUE": "return",
    "FOR_ITER": "for",
    "STORE_SUBSCR": "[]=",
    "STORE_SLICE": "[]=",
    "DELETE_SUBSCR": "del []",
}
_MOST_FUNCTIONS = 200


class Mention(NamedTuple):
    """One line of one function."""

    code: CodeType
    line: Line
    words: set[str]
    """Its variables, attributes, strings and keywords, and those of `_OPERATIONS` that it does."""
    assigned: set[str]
    """The variables and attributes that it assigns or deletes."""


def mentions(codes: Iterable[CodeType], word: str) -> list[Mention]:
    having = [code for code in with_inner(codes) if _has(code, word)]
    return [line for code in having[:_MOST_FUNCTIONS] for line in lines_of(code) if word in line.words]


def with_inner(codes: Iterable[CodeType]) -> list[CodeType]:
    """These, and the functions that are defined inside them."""
    found = {id(code): code for code in codes}
    queue = list(found.values())
    for code in queue:
        inner = [value for value in code.co_consts if type(value) is CodeType and id(value) not in found]
        found.update(zip(map(id, inner), inner))
        queue += inner
    return queue


def lines_of(code: CodeType) -> list[Mention]:
    starts = dict(dis.findlinestarts(code))
    lines: dict[int, Mention] = {}
    number = code.co_firstlineno
    before = ""
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        line = lines.setdefault(number, Mention(code, Line(code.co_filename, number), set(), set()))
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        words = [] if step.opname.startswith("COMPARE") else list(_words(value))
        line.words.update(words)
        if step.opname in _OPERATIONS and (step.opname, before) != ("RETURN_VALUE", "LOAD_CONST"):
            line.words.add(_OPERATIONS[step.opname])
        before = step.opname
        if step.opname.startswith(("STORE_", "DELETE_")):
            line.assigned.update(words)
    return list(lines.values())


def chosen(*choices: Sequence[Mention], is_exhaustive: bool = False) -> Origin | None:
    """The first line of the first choice that has any. It is certain if no other line could be the one."""
    found = next(filter(None, choices), None)
    return Origin(found[0].line, is_certain=is_exhaustive and len(found) == 1) if found else None


def adding_lines(codes: Iterable[CodeType], name: str) -> list[Mention]:
    """The lines outside constructors that use `name`, and add an item or write in place."""
    found = _outside_constructors(codes, name)
    return [mention for mention in found if mention.words & _ADDS or any(map(_is_in_place, mention.words))]


def may_store(mention: Mention) -> bool:
    """False for a line that takes an item out, and adds none."""
    return bool(mention.words & _ADDS) or mention.words.isdisjoint({*_EMPTIES, "get", "get_nowait"})


def storing_line(codes: Collection[CodeType], name: str) -> Origin | None:
    found = _outside_constructors(codes, name)
    # A reset assigns a constant or an empty container, and so names nothing but its target.
    assigning = [mention for mention in found if name in mention.assigned and len(mention.words) > 2]
    return chosen(adding_lines(codes, name), assigning)


def releasing_lines(codes: Iterable[CodeType], name: str) -> list[Mention]:
    found = _outside_constructors(codes, name)
    return [mention for mention in found if name in mention.assigned or mention.words & _EMPTIES]


def may_read(code: CodeType, variable: str) -> bool:
    """Whether a function does more with its variable than fill it and empty it."""
    for function in with_inner([code]):
        steps = list(dis.get_instructions(function))
        for step, following in zip(steps, steps[1:]):
            is_load = "LOAD" in step.opname and variable in _words(step.argval)
            if is_load and (_ADDS | _EMPTIES).isdisjoint(_words(following.argval)):
                return True
    return variable in code.co_varnames[: code.co_argcount]


def line_returning_a_value(code: CodeType) -> Line | None:
    """The last `return` that gives something other than a constant, or what `save_for_backward` returns."""
    starts = dict(dis.findlinestarts(code))
    saving = {mention.line.number for mention in lines_of(code) if "save_for_backward" in mention.words}
    number = code.co_firstlineno
    before = ""
    found = None
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        if step.opname == "RETURN_VALUE" and (before != "LOAD_CONST" or step.is_jump_target) and number not in saving:
            found = Line(code.co_filename, number)
        before = step.opname
    return found


def _outside_constructors(codes: Iterable[CodeType], name: str) -> list[Mention]:
    """The body of a class, where a field gets its default, counts as one."""
    found = (mention for mention in mentions(codes, name) if mention.code.co_name not in CONSTRUCTORS)
    return [mention for mention in found if mention.code.co_names[:3] != _START_OF_CLASS_BODY]


def _is_in_place(word: str) -> bool:
    return word.endswith("_") and not word.startswith("_")


def _has(code: CodeType, word: str) -> bool:
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return any(word in some for some in names) or any(word in _words(constant) for constant in code.co_consts)


def _words(value: object) -> Iterator[str]:
    if type(value) is CodeType:
        yield value.co_name
    yield from (part for part in (value if type(value) is tuple else (value,)) if type(part) is str)
