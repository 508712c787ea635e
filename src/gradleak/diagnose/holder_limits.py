"""What the user's source says about when a holder, or an object that it is part of, lets go."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gradleak.diagnose.bounds import Bounds, is_cut_short
from gradleak.diagnose.holder_source import Origin, code_of, sites_about
from gradleak.diagnose.holders.holder import Holder
from gradleak.diagnose.namesakes import without_namesakes
from gradleak.diagnose.source import Site
from gradleak.heap.census import Census


class Limits:
    def __init__(self, holder: Holder, origin: Origin, census: Census) -> None:
        self._bounds = Bounds(code_of(census))
        self._holder, self._origin, self._census = holder, origin, census
        self._nearby = without_namesakes(origin.nearby, origin.name) if origin.is_attribute else origin.nearby

    def seems_bounded(self) -> bool:
        origin = self._origin
        named = (one for one in self._holder.place.ancestry() if one.name and one.parent)
        inner = itertools.takewhile(lambda one: one.name != origin.name, named)
        return (
            self._bounds.is_trimmed(self._nearby, origin.name, origin.site, has_slots=not self._holder.is_chain)
            or any(self._bounds.is_renewed(sites, name) for sites, name in self._owners(with_root=False))
            or any(is_cut_short(sites_about(one, self._census), str(one.name)) for one in inner)
            or self._census.code.is_partial
        )

    def is_cleared_each_epoch(self) -> bool:
        code, is_cleared = self._census.code, self._bounds.is_cleared_each_epoch
        running = (site for one in self._census.running for site in code.at(one.file, one.line)[-1:])
        loops = [(site.file, line) for site in running for line in site.loops]
        return is_cleared(self._nearby, self._origin.name, False, loops) or any(
            is_cleared(sites, name, True, loops) for sites, name in self._owners(with_root=bool(loops))
        )

    def _owners(self, with_root: bool) -> Iterator[tuple[list[Site], str]]:
        for place in self._holder.place.ancestry():
            if (place.parent or with_root) and place.name and place.name != self._origin.name:
                yield sites_about(place, self._census), place.name
