"""The templates of each routine."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lazygrad.codegen.writer import Writer
from lazygrad.graph.routines.base import Routine
from lazygrad.schedule.loop import Loop


class Templates(NamedTuple):
    """The functions that write one kind of loop: as tasks with explicit vectors, and as blocks of threads."""

    cpu: Callable[[Writer, Loop], None]
    gpu: Callable[[Writer, Loop], None]


ROUTINES: dict[type[Routine], Templates] = {}
