"""The deferred checks of a jitted function, which each replay makes anew from the flags that its plan computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core import deferred_checks
from lazygrad.core.base import Storage
from lazygrad.engine.record import checks, known
from lazygrad.engine.record.checks import Check, Checks, Complaint
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec


class _Flag(NamedTuple):
    spec: Spec
    buffer: int
    complaint: Complaint


class ReplayedChecks:
    def __init__(self, made: Sequence[Check], places: dict[int, int], results: Sequence[Lazy], inputs: int) -> None:
        """`places` gives each value's buffer by serial, with the `inputs` first. `results` are what a replay sets."""
        numbers = {check: number for number, check in enumerate(made)}
        self._flags = [_Flag(x.flag.spec, places[x.flag.serial], x.complaint) for x in made if x.flag is not None]
        self._causes = [[numbers[y] for y in checks.oldest_first(x.causes) if y in numbers] for x in made]
        # Results share a few sets of checks. Each is kept as pairs: a check's number, and whether it is its refusal.
        kinds = {kind: place for place, kind in enumerate(dict.fromkeys(x.checks for x in results))}
        self._kinds = [
            [(numbers[x.check], x is not x.check) for x in kind or () if x.check in numbers] for kind in kinds
        ]
        self._kind_of = [kinds[x.checks] for x in results]
        ranges = [(places.get(serial, inputs), *x.range[1:]) for x in made if x.range for serial in x.range.serials]
        is_complete = all(x.range for x in made) and all(place < inputs for place, *_ in ranges)
        on_gpu = any(spec.device != "cpu" for spec, _, _ in self._flags)
        self._ranges = ranges if is_complete and on_gpu else None

    def are_met(self, storages: Sequence[Storage]) -> bool:
        """Whether the host can tell before a replay that all will pass, as it can for labels from an array."""
        for place, low, high, exempt in self._ranges or ():
            bounds = known.bounds(storages[place].value, exempt)
            if bounds is None or bounds[0] < low or bounds[1] >= high:
                return False
        return self._ranges is not None

    def may_fail(self, buffers: Sequence[Any]) -> bool:
        """Whether a check may have failed. Only on the CPU, where the plan has finished, are the flags read to tell."""
        return any(spec.device != "cpu" or known.flag_on_cpu(buffers[place]) for spec, place, _ in self._flags)

    def again(self, buffers: Sequence[Any]) -> list[Checks]:
        """Make the checks anew from a replay's flags, and return those that each result depends on."""
        made: list[Check] = []
        for (spec, place, complaint), causes in zip(self._flags, self._causes, strict=True):
            flag = Lazy.holding(spec, buffers[place])
            flag.checks = frozenset([made[number] for number in causes]) or None
            made.append(deferred_checks.defer(flag, complaint))
        kinds = [frozenset([made[n].refusal if refused else made[n] for n, refused in x]) or None for x in self._kinds]
        return [kinds[kind] for kind in self._kind_of]
