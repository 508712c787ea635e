"""Which code is the user's own, and which is a library's."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, Callable

import psutil

from gradleak.heap import objects

_STANDARD_LIBRARY = os.path.join(sysconfig.get_paths()["stdlib"], "")
_OWN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_DEMO = os.path.join(_OWN, "demo", "")
# `python -c` may hold the job itself, or only start one from files, as pytest-xdist's workers do.
_IS_INLINE = sys.argv[:1] == ["-c"] and "torch" in psutil.Process().cmdline()[-len(sys.argv) :][0]
_MACHINERY = re.compile(
    r"-packages[/\\](torch|(pytorch_)?lightning(_\w+)?|tensorboard|google|numpy|tqdm|rich)[/\\]|contextlib\.py$"
    r"|-packages[/\\](accelerate[/\\]|deepspeed[/\\]|transformers[/\\](train|optimization|utils[/\\]|integrations[/\\]))"
)
_FRAMEWORKS = frozenset({"builtins", "gradleak", "lightning", "pytorch_lightning", "torch", "transformers"})
_module_dict: Callable[[object], dict[str, Any]] = vars(types.ModuleType)["__dict__"].__get__


def globals_of(module: object) -> dict[str, Any]:
    """Read past `__getattr__`, which in a lazy module would import things."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    return _module_dict(module)


def is_generated(path: str) -> bool:
    """Code that a library writes, such as a dataclass's constructor, has no file."""
    return path.startswith(("<frozen", "<attrs", "<eval_with_key>")) or (path == "<string>" and not _IS_INLINE)


def is_library_file(path: str) -> bool:
    is_installed = "site-packages" in path or "dist-packages" in path
    is_library = is_installed or is_generated(path) or path.startswith((_STANDARD_LIBRARY, _OWN))
    return is_library and not path.startswith(_DEMO)


def is_standard_file(path: str) -> bool:
    return path.startswith("<frozen") or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)


def is_framework_file(path: str) -> bool:
    """Whether it is part of the machinery that runs every step, and so never the line to show."""
    if path.startswith(_DEMO) or not is_library_file(path):
        return False
    return path.startswith((_OWN, "<frozen importlib", "<eval_with_key>")) or bool(_MACHINERY.search(path))


class UserCode:
    """What is not installed, and the installed packages that the job itself comes from."""

    def __init__(self, own_modules: Iterable[str]) -> None:
        self._packages = {module.partition(".")[0] for module in own_modules} - {"__main__"}
        self._answers: dict[str, bool] = {}
        self._modules: list[str] = []
        self._modules_loaded = 0

    def owns_module(self, name: object) -> bool:
        if type(name) is not str:
            return False
        if name not in self._answers:
            self._answers[name] = self._is_users(name)
        return self._answers[name]

    def owns_class(self, kind: type) -> bool:
        return self.owns_module(objects.module_of(kind))

    def owns_function(self, function: types.FunctionType) -> bool:
        return self.owns_module(function.__globals__.get("__name__"))

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of the user's modules."""
        if len(sys.modules) != self._modules_loaded:
            self._modules_loaded = len(sys.modules)
            # Thousands of modules belong to a few installed packages, which are ruled out first.
            names = list(sys.modules)
            installed = {name for name in names if "." not in name and self._is_installed(name)}
            self._modules = [name for name in names if name.partition(".")[0] not in installed and self._is_users(name)]
        return [globals_of(sys.modules.get(name)) for name in self._modules]

    def _is_installed(self, package: str) -> bool:
        return (
            package != "gradleak" and "__file__" in globals_of(sys.modules.get(package)) and not self._is_users(package)
        )

    def _is_users(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in _FRAMEWORKS:
            return name.startswith("gradleak.demo")
        if package in self._packages:
            return True
        if name not in sys.modules:
            return package not in sys.modules and not name.startswith(("pybind11", "_"))  # Loaded from a path.
        file = globals_of(sys.modules[name]).get("__file__")
        return not is_library_file(file) if type(file) is str else name == "__main__"
