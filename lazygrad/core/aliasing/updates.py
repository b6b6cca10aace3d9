"""Updates of many tensors by one call, such as an optimizer's.

The ordinary way records a result for each tensor, points its storage at that, and flushes. A step that repeats skips
all three: its plan is looked up from the bare calls, and the storages keep their values (`engine/flush/updates.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from lazygrad.core.aliasing.writes import Update, lock, store
from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.engine import recorder
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy, has_weak_references, pending
from lazygrad.runtime.process import interrupt

_spec_of, _targets_of = attrgetter("spec"), attrgetter("targets")


class UpdateCall(NamedTuple):
    """A call whose results are the `StateUpdate`s of its targets, in order."""

    operation: Update
    settings: Sequence[Any]  # its first operands: tensors, floats or None
    tensors: Sequence[Tensor]  # the others, which include the targets
    static: dict[str, Any]
    targets: Sequence[Tensor]
    is_guarded: bool  # whether it keeps the old values if a check fails, so that the new ones depend on none

    def record(self) -> None:
        whole = [x._storage for x in self.targets if not x._chain]
        if len(set(whole)) < len(whole):  # each would start from the old values, and the last would undo the others
            raise NotImplementedError("an optimizer's state has one tensor in two places: give each a clone of it")
        results = self.operation(*self.settings, *self.tensors, **self.static)
        for x, result in zip(self.targets, results, strict=True) if self.is_guarded else ():
            result.checks = None if x._storage.shared else x._storage.value.checks
        store(self.targets, results)

    def bare_call(self) -> Lazy | None:
        """The call with no results. None if it has not been traced yet, or if the targets would gain a check."""
        kinds: list[Any] = []
        values, numbers = [], []
        for x in self.settings:
            if isinstance(x, TensorBase):
                kinds.append(x._spec)
                values.append(x._value())
            elif x is None:
                kinds.append(None)
            else:
                kinds.append(type(x))
                numbers.append(x)
        own = [x._value() if x._chain else x._storage.value for x in self.tensors]
        traced_op = self.operation.known_for([*kinds, *map(_spec_of, own)], self.static)
        inputs = (*values, *own)
        if traced_op is None or (checks.active and not self.is_guarded and checks.pruned(checks.inherited(inputs))):
            return None
        call = pending(traced_op.specs[0], traced_op, inputs, tuple(numbers))
        call.site = None
        return call


def can_update_in_place() -> bool:
    return not mode.levels and recorder.takes_macros()


def record_all(updates: Iterable[UpdateCall]) -> None:
    for update in updates:
        update.record()


def update_in_place(describe: Callable[[], Iterable[UpdateCall]]) -> bool:
    """Run the updates now, if the same work has run before. Otherwise change nothing, and return False."""
    updates, serial = [*describe()], None
    targets = [*chain.from_iterable(map(_targets_of, updates))]
    try:
        with lock, recorder.lock:  # no other thread may replace a target's value meanwhile
            interrupt.hold(may_raise=True)
            if not _are_plain(targets):
                return False
            calls: list[Any] = [update.bare_call() for update in updates]
            del updates  # or their flags would count as held
            serial = targets[0]._storage.value.serial
            if None in calls or not recorder.run_update(calls):
                return False
            for x in targets:
                x._storage.version += x._counts_writes
            return True
    except KeyboardInterrupt:
        if serial is not None and serial == targets[0]._storage.value.serial:
            record_all(describe())  # it stays pending with the rest of its step, as after any flush that is cut short
        raise
    finally:
        interrupt.resume()


def _are_plain(targets: Sequence[Tensor]) -> bool:
    """Whether each is all of an ordinary storage, and no table, such as that of kept casts, has noted its value."""
    values = [s.value for x in targets if type(s := x._storage) is Storage and s.shared is None and not x._chain]
    return 0 < len(values) == len(targets) and not has_weak_references(values)
