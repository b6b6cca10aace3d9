"""The snapshots of one call of a checkpointed function. A later change to any of them calls for a second run."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any

from lazygrad.core.base import Storage, TensorBase
from lazygrad.core.gradients.summaries import NodeSummary
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.engine.memory.remat import refills
from lazygrad.engine.recorder import thread
from lazygrad.nn.modules.hooks import Hooked, every_module
from lazygrad.nn.modules.listeners import call_listeners
from lazygrad.nn.modules.tables import attributes_of
from lazygrad.tensors.state import tensors_in
from lazygrad.utils.python_state.layers import snapshot_of_layer
from lazygrad.utils.python_state.scopes import Scope, is_installed, is_searched
from lazygrad.utils.python_state.search import search, search_again, unwrapped, widen
from lazygrad.utils.python_state.second_run import Call
from lazygrad.utils.python_state.snapshots import IGNORED, OfSpec, Place, Snapshot, is_dense
from lazygrad.utils.python_state.watching import Watch
from lazygrad.weak import WeakKeys

_NO_CODE, _UNWATCHED = Scope(), contextlib.nullcontext()


class PythonState:
    """A context around the call. Its own changes are side effects, which happen once, so it stops watching those."""

    _living: WeakKeys[PythonState, None] = WeakKeys()

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call: Call | None = Call(function, args, kwargs)  # None if it cannot be repeated
        self.draws = self._call.draws
        self.summaries: Sequence[NodeSummary] = ()  # of the first run
        self._outer: PythonState | None = None  # of an enclosing checkpoint, whose second run includes this call
        self._tape, self._outside = thread.tape, {id(x): x for x in (*args, *kwargs.values())}
        self._snapshots: list[tuple[Snapshot, Scope]] = []
        self._modules: dict[int, Hooked] = {}  # that it has called
        self._hooks: list[Any] = []  # theirs, when it returned
        self._searched: set[Hashable] = set()  # the keys of the scopes so far
        self._own: set[Place] = set()  # that it has changed
        self._updated: set[tuple[Place, Scope]] = set()  # by later checkpointed calls, with the code that reads them
        self._partial: dict[Scope, list[tuple[Any, ...]]] = {}  # the arguments of the searches that left code out
        self._watch: Watch | None = None
        self._search(function, args, kwargs)

    def _search(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_forward: bool = False) -> None:
        with current_tracer().suspended(), _UNWATCHED if self._watch is None else self._watch.paused():
            found = search(function, args, kwargs, self._outside, is_forward)
            more = [search_again(key, x, self._outside) for x in found.returned for key in self._searched]
        if found.scope.unread:
            self._partial.setdefault(found.scope, []).append((function, args, kwargs, is_forward))
            self._watch = self._watch or Watch()
        self._searched.add(found.key)
        for each in found, *more:
            self._snapshots += [(x, each.scope) for x in each.snapshots]

    def __enter__(self) -> PythonState:
        call_listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        call_listeners.remove(self)
        if self._watch is not None:
            self._watch.stop()
        self._partial.clear()
        self._outside.clear()

    def before_forward(self, module: Hooked, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if thread.tape is not self._tape:
            return
        self._modules[id(module)] = module
        if not is_tracing() and (snapshot := snapshot_of_layer(module)) is not None:
            self._snapshots.append((snapshot, _NO_CODE))
        else:
            self._search(module, args, kwargs, is_forward=True)

    def around_hook(self, hook: Any, run: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call `run`, which stands for the hook.

        An installed package's hook counts only if it acts. Those that collect outputs are switched off after each
        forward pass, which would cost a second run in every step.
        """
        if thread.tape is not self._tape:
            return run(*arguments)
        function = inspect.unwrap(unwrapped(hook)[0])
        is_python = type(function) is types.FunctionType
        if is_python and not is_searched(function.__globals__.get("__name__")):  # as those of a sharded model
            return run(*arguments)
        if not (is_python and is_installed(function.__code__)):
            self._search(hook, arguments, {})
            return run(*arguments)
        before, result = _marks(arguments), run(*arguments)
        if (result is not None and result is not arguments[-1]) or before != _marks(arguments):
            self._search(hook, arguments, {})
        return result

    def _follow_what_ran(self, watch: Watch) -> None:
        watch.stop()
        while widened := [scope for scope in self._partial if widen(scope, watch.codes)]:
            for arguments in [x for scope in widened for x in self._partial.pop(scope)]:
                self._search(*arguments)

    def drop_side_effects(self) -> None:
        if self._watch is not None:
            self._follow_what_ran(self._watch)
        if self._call is not None and not self._call.is_repeatable():
            self._call = None
        updated: set[tuple[Place, Scope]] = set()
        with current_tracer().suspended():
            for snapshot, scope in self._snapshots:
                if changes := snapshot.changes():
                    updated.update((x.place, scope) for x in changes)
                    # An old value may have the last step's history, whose checkpoint would hold the step before it.
                    snapshot.forget(changes)
            self._hooks = self._present_hooks()
        self._own = {place for place, _ in updated}
        for other in self._living if updated else ():
            other._updated |= updated
        self._living[self] = None

    def _present_hooks(self) -> list[Any]:
        hooked = [x for x in self._modules.values() if x._lazygrad_has_hooks or every_module._lazygrad_has_hooks]
        tables = [y for x in hooked for z in (every_module, x) for y in (z._forward_pre_hooks, z._forward_hooks)]
        return [item for table in tables for item in table.items()]

    def keep_tensors(self, storages: Container[Storage]) -> None:
        """Let go of other tensors, whose elements no recomputation reads."""
        with current_tracer().suspended():
            for snapshot, _ in self._snapshots:
                values = snapshot.values
                for n in compress(count(), map(issubclass, map(type, values), repeat(TensorBase))):
                    if not is_dense(x := values[n]) or _is_gathered(x._storage):
                        values[n] = IGNORED
                    elif x._storage not in storages:
                        values[n] = OfSpec(x._spec)

    def defer_to(self, outer: Any) -> None:
        """Let go of the arguments, which are activations of that checkpoint, unless it has itself changed the state."""
        if self._outer is None and not self._suspects():
            self._call, self._outer = None, outer

    def _suspects(self) -> list[str]:
        """The names of what has changed since the function returned."""
        with current_tracer().suspended():
            names = [
                x.label
                for snapshot, scope in self._snapshots
                for x in snapshot.changes()
                if x.is_reset or not (x.place in self._own or (x.place, scope) in self._updated)
            ]
            return names + ["_forward_hooks"] * (self._present_hooks() != self._hooks)

    def check_unchanged(self) -> None:
        if not (names := self._suspects()):
            return
        judge = self
        while judge._outer is not None:
            judge = judge._outer
        error = RuntimeError(
            f"`{'` or `'.join([*dict.fromkeys(names)][:8])}`, which a checkpointed function reads, has changed since "
            "the function ran. PyTorch would recompute with the change. Pass the value as an argument, or change it "
            "after backward."
        )
        try:
            if judge._call is not None and judge._call.does_the_same(judge.summaries):
                return
        except Exception as cause:
            raise error from cause
        raise error


def _is_gathered(storage: Storage) -> bool:
    """Whether it is a whole weight of a sharded model, whose place its shard will take."""
    return bool(refills) and type(storage) is Storage and storage.value in refills


def _marks(arguments: Sequence[Any]) -> list[int]:
    """Numbers that change if a hook writes to one of its tensors, or sets an attribute of its module."""
    with current_tracer().suspended():
        versions = [x._storage.version for x in tensors_in(arguments[1:]) if is_dense(x)]
        return [*versions, *map(id, attributes_of(arguments[0]).values())]
