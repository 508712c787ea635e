"""How well a statement that stores to a holder's name agrees with what was seen to grow."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from gradleak.diagnose.holders.holder import Holder
from gradleak.diagnose.source import Site
from gradleak.diagnose.syntax import last_name, targets_of
from gradleak.heap import objects
from gradleak.heap.census import Census, Place

_GIVE_NO_TENSOR = ("item", "tolist", "float", "int")
_GIVE_NO_GRAPH = (*_GIVE_NO_TENSOR, "detach", "numpy")


@dataclass
class StoreFit:
    holder: Holder
    named: Place
    """The place on the holder's path that the statements store to."""
    has_graphs: bool
    owners: Sequence[str]
    """The class of its owner, and then the bases."""
    census: Census

    def __call__(self, site: Site) -> float:
        score = -2.0 * self._is_other_item(site) - 1.0 * self._is_switched_off(site) - 0.7 * self._is_cut(site)
        if site.owner in self.owners:
            score -= 0.01 * self.owners.index(site.owner)  # A base's method may be overridden.
        if self.named.parent is None:
            is_variable = any(isinstance(part, ast.Name) and part.id == self.named.name for part in site.parts())
            is_running = any((site.file, site.function) == (one.file, one.function) for one in self.census.running)
            score += 0.6 * is_variable + 0.3 * is_running
        return score

    def _is_other_item(self, site: Site) -> bool:
        named = self.named
        below = next((one for one in self.holder.place.ancestry() if one.parent is named and one.is_item), None)
        items = (one for one in site.parts() if isinstance(one, ast.Subscript) and last_name(one.value) == named.name)
        keys = {f"[{item.slice.value!r}]" for item in items if isinstance(item.slice, ast.Constant)}
        return bool(below and keys and below.path.removeprefix(named.path) not in keys)

    def _is_switched_off(self, site: Site) -> bool:
        """Whether it is under `if self.flag`, and the owner's flag says no."""
        if self.named.parent is None or site.owner not in self.owners:
            return False
        owner = self.named.parent.obj
        own = objects.attributes(owner, self.census.sizer.shapes.of(owner))
        # A review may come in either mode.
        flags = {name: value for name, value in own.items() if type(value) is bool and name != "training"}
        failing = {f"{'not ' * value}self.{name}" for name, value in flags.items()}
        return any(ast.unparse(guard) in failing for guard in site.guards)

    def _is_cut(self, site: Site) -> bool:
        """Whether it stores a number or a detached tensor, where more than that was seen."""
        cuts = _GIVE_NO_GRAPH if self.has_graphs else _GIVE_NO_TENSOR if self.holder.rate.tensors > 0 else ()
        variables = {part.id for part in site.parts() if isinstance(part, ast.Name)} - {"self", self.named.name}
        sources = (self._last_assignment(name, site) for name in variables)
        values = (one.node.value for one in sources if one and isinstance(one.node, ast.Assign))
        return any(_calls(part, cuts) for part in (*site.parts(), *values))

    def _last_assignment(self, name: str, site: Site) -> Site | None:
        above = [
            one
            for one in self.census.code.sites_in(name, [site.file])
            if (one.owner, one.function) == (site.owner, site.function) and one.node.lineno < site.node.lineno
        ]
        return next((one for one in reversed(above) if name in map(last_name, targets_of(one.node))), None)


def _calls(node: ast.AST, names: Sequence[str]) -> bool:
    if not isinstance(node, ast.Call):
        return False
    # `tensor.float()` is still a tensor, and `float(tensor)` is not.
    is_cast = isinstance(node.func, ast.Attribute) and node.func.attr in ("float", "int")
    return last_name(node.func) in names and not is_cast
