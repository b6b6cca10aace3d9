"""The deferred checks of a jitted function, which each replay makes anew from the flags that its plan computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.engine import checks, known
from lazygrad.engine.checks import Check, Checks
from lazygrad.engine.lazy import Lazy
from lazygrad.tensors import faults


class ReplayedChecks:
    def __init__(self, made: Sequence[Check], places: dict[int, int], results: Sequence[Lazy]) -> None:
        """`places` has the place of each value's buffer, by serial. `results` are the values that a replay sets."""
        numbers = {check: number for number, check in enumerate(made)}
        self._flags = [(x.flag.spec, places[x.flag.serial], x.complaint) for x in made if x.flag is not None]
        self._causes = [[numbers[y] for y in checks.oldest_first(x.causes) if y in numbers] for x in made]
        kinds = {kind: place for place, kind in enumerate(dict.fromkeys(x.checks for x in results))}
        self._kinds = [
            [(numbers[x.check], x is not x.check) for x in kind or () if x.check in numbers] for kind in kinds
        ]
        self._kind_of = [kinds[x.checks] for x in results]

    def may_fail(self, buffers: Sequence[Any]) -> bool:
        """On the CPU the plan has finished, so its flags can be read for nothing."""
        return any(spec.device != "cpu" or known.flag_on_cpu(buffers[place]) for spec, place, _ in self._flags)

    def again(self, buffers: Sequence[Any]) -> list[Checks]:
        """The checks of each result of a replay."""
        made: list[Check] = []
        for (spec, place, complaint), causes in zip(self._flags, self._causes, strict=True):
            flag = Lazy.holding(spec, buffers[place])
            flag.checks = frozenset([made[number] for number in causes]) or None
            made.append(faults.defer(flag, complaint))
        kinds = [frozenset([made[n].refusal if refused else made[n] for n, refused in x]) or None for x in self._kinds]
        return [kinds[kind] for kind in self._kind_of]
