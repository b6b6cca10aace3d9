"""Lets the profiler and the reports see each plan that runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from lazygrad.engine.outline import Outline
from lazygrad.engine.sites import Site
from lazygrad.runtime.device import Timing

if TYPE_CHECKING:
    from lazygrad.engine.plan import BoundPlan


class Provenance(NamedTuple):
    """Where some work comes from. There is a site and a serial for each step of the outline."""

    outline: Outline
    sites: Sequence[Site | None]
    serials: Sequence[int]  # empty for a replay, whose calls are not recorded again


class Watcher(Protocol):
    def wants_times(self, bound: BoundPlan) -> bool: ...

    def ran(self, bound: BoundPlan, provenance: Provenance, timing: Timing | None) -> None:
        """The launches have been asked for, and may not have finished."""


watchers: list[Watcher] = []
