"""The snapshots of one call of a checkpointed function, and the judgement of which later changes count."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any, NoReturn

from lazygrad.core.base import Storage, TensorBase
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.engine.recorder import thread
from lazygrad.nn.modules.hooks import Hooked, every_module
from lazygrad.nn.modules.listeners import call_listeners
from lazygrad.tensors.state import tensors_in
from lazygrad.utils.python_state.layers import snapshot_of_layer
from lazygrad.utils.python_state.scopes import ATOMS, Scope, is_searched
from lazygrad.utils.python_state.search import search, search_again, unwrapped, widen
from lazygrad.utils.python_state.snapshots import (
    ABSENT,
    IGNORED,
    Change,
    Elements,
    OfSpec,
    Snapshot,
    are_alike,
    is_dense,
)
from lazygrad.utils.python_state.syntax import Name, Reads, reads_of
from lazygrad.utils.python_state.watching import Watch
from lazygrad.weak import WeakKeys

_NO_CODE, _UNWATCHED = Scope(), contextlib.nullcontext()
_METADATA = frozenset({"shape", "size", "ndim", "dim", "numel", "dtype", "device"})


class PythonState:
    """A context around the call. Its own changes are side effects, which happen once, so it stops watching those."""

    _living: WeakKeys[PythonState, None] = WeakKeys()

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tape, self._outside = thread.tape, {id(x): x for x in (*args, *kwargs.values())}
        self._snapshots: list[tuple[Snapshot, Scope]] = []
        self._modules: dict[int, Hooked] = {}  # that it has called
        self._hooks: set[tuple[int, int]] = set()  # the ids of each of those and of a hook that it had
        self._acting_hooks: list[tuple[Hooked, Any]] = []  # those that have changed a tensor or a result
        self._changed_by_others: set[tuple[int, Name]] = set()  # by later checkpointed functions
        self._searched: set[Hashable] = set()  # the keys of the scopes so far
        self._own: set[tuple[int, Name]] = set()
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
        """Call `run`, which stands for the hook. One that only observes may be removed, and may read anything."""
        if thread.tape is not self._tape:
            return run(*arguments)
        with current_tracer().suspended():
            module, reads, tensors = arguments[0], _reads_of_hook(hook), tensors_in(arguments[1:])
            versions, attributes = [x._storage.version for x in tensors if is_dense(x)], _ids(module)
        if is_known := reads is not None and (reads.has_effect or reads.sets_attributes):
            self._search(hook, arguments, {})
        result = run(*arguments)
        with current_tracer().suspended():
            has_acted = result is not None and result is not arguments[-1]
            has_acted |= versions != [x._storage.version for x in tensors if is_dense(x)]
            needs_search = not is_known and reads is not None and (has_acted or attributes != _ids(module))
        if needs_search:
            self._search(hook, arguments, {})
        self._acting_hooks += [(module, hook)] * has_acted
        return result

    def _follow_what_ran(self, watch: Watch) -> None:
        watch.stop()
        while widened := [scope for scope in self._partial if widen(scope, watch.codes)]:
            for arguments in [x for scope in widened for x in self._partial.pop(scope)]:
                self._search(*arguments)

    def drop_side_effects(self) -> None:
        if self._watch is not None:
            self._follow_what_ran(self._watch)
        with current_tracer().suspended():
            for snapshot, _ in self._snapshots:
                if changes := snapshot.changes():
                    is_list = type(snapshot) is Elements
                    self._own.update((x.owner, None) if is_list else x.place for x in changes)
                    # An old value may have the last step's history, whose checkpoint would hold the step before it.
                    snapshot.forget({*snapshot.names()} if is_list else {x.name for x in changes})
            self._hooks = {(id(module), id(hook)) for module, hook in self._present_hooks()}
            self._acting_hooks = [x for x in self._acting_hooks if (id(x[0]), id(x[1])) in self._hooks]
        for other in self._living if self._own else ():
            other._changed_by_others |= self._own
        self._living[self] = None

    def _present_hooks(self) -> list[tuple[Hooked, Any]]:
        hooked = [x for x in self._modules.values() if x._lazygrad_has_hooks or every_module._lazygrad_has_hooks]
        tables = [(x, y) for x in hooked for z in (every_module, x) for y in (z._forward_pre_hooks, z._forward_hooks)]
        return [(module, hook) for module, table in tables for hook in table.values()]

    def keep_tensors(self, storages: Container[Storage]) -> None:
        """Let go of other tensors, which no recomputation reads, and of variables that have nothing else."""
        kept = []
        with current_tracer().suspended():
            for snapshot, scope in self._snapshots:
                values = snapshot.values
                for n in compress(count(), map(issubclass, map(type, values), repeat(TensorBase))):
                    if not is_dense(x := values[n]):
                        values[n] = IGNORED
                    elif x._storage not in storages:
                        is_measured = not _METADATA.isdisjoint(scope.members.get(snapshot.names()[n], ()))
                        values[n] = OfSpec(x._spec) if is_measured else IGNORED
                if not snapshot.is_empty():
                    kept.append((snapshot, scope))
        self._snapshots = kept

    def check_unchanged(self) -> None:
        with current_tracer().suspended():
            for snapshot, scope in self._snapshots:
                if changes := snapshot.changes():
                    for change in self._harmful(changes, snapshot, scope):
                        _refuse(change.name if change.container is None else _item_name(change))
            present = self._present_hooks()
            ids = {(id(module), id(hook)) for module, hook in present}
            removed = [x for x in self._acting_hooks if (id(x[0]), id(x[1])) not in ids]
            added = [x for x in present if (id(x[0]), id(x[1])) not in self._hooks and _may_act(x[1])]
            for module, _ in *removed, *added:
                _refuse(f"the forward hooks of a {type(module).__name__}", is_name=False)

    def _harmful(self, changes: list[Change], snapshot: Snapshot, scope: Scope) -> Iterator[Change]:
        changes = [x for x in changes if x.place not in self._own and (x.owner, None) not in self._own]
        written = [x for x in changes if x.name in scope.written or x.container in scope.written]
        has_new_cache = any(type(x.new) not in ATOMS or x.new is None for x in written)
        overwritten = scope.overwritten(snapshot.kind)
        for change in changes:
            if any(change is x for x in written) and self._is_upkeep(change, has_new_cache):
                continue
            if change.name in overwritten:
                continue
            if change.new is ABSENT and not (snapshot.is_whole or change.container or change.name in scope.probed):
                continue  # PyTorch raises for one that is gone
            is_named = not snapshot.is_whole and change.container is None
            if (change.name if is_named else change.container) in _idle_names(self._scopes(), self._read_unnamed()):
                continue
            if not are_alike(change.old, change.new, set()):
                yield change

    def _is_upkeep(self, change: Change, has_new_cache: bool) -> bool:
        """Whether a change to a place that the function writes to is that of another call, as when a cache grows."""
        if {change.place, (change.owner, None)} & self._changed_by_others:
            return True
        old, new = change.old, change.new
        if is_dense(old) and is_dense(new):
            return old._spec is not new._spec
        return has_new_cache or old is ABSENT or new is ABSENT

    def _scopes(self) -> frozenset[tuple[Scope, int]]:
        return frozenset((scope, len(scope.flows)) for _, scope in self._snapshots)

    def _read_unnamed(self) -> frozenset[Name]:
        return frozenset(name for x, _ in self._snapshots if x.is_whole for name in x.names())


def _ids(module: Hooked) -> list[int]:
    return [*map(id, vars(module).values())]


def _reads_of_hook(hook: Any) -> Reads | None:
    """None for one of lazygrad's own."""
    function = unwrapped(hook)[0]
    while type(function) is types.FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    is_python = type(function) is types.FunctionType and is_searched(function.__globals__.get("__name__"))
    return reads_of(function.__code__) if is_python else None


def _may_act(hook: Any) -> bool:
    return (reads := _reads_of_hook(hook)) is not None and reads.has_effect


@functools.lru_cache(maxsize=64)
def _idle_names(scopes: Iterable[tuple[Scope, int]], read: frozenset[Name]) -> set[Name]:
    """The names whose values reach no result, such as a step that is only appended to a log."""
    flows, live = [flow for scope, _ in scopes for flow in scope.flows], {None, *read}
    while reached := [flow for flow in flows if flow.target in live]:
        flows = [flow for flow in flows if flow.target not in live]
        live.update(*(flow.sources for flow in reached))
    return {name for flow in flows for name in flow.sources} - live


def _item_name(change: Change) -> str:
    return f"{change.container}" if change.name is Elements.LENGTH else f"{change.container}[{change.name!r}]"


def _refuse(what: Name, is_name: bool = True) -> NoReturn:
    subject = f"`{what}`, which a checkpointed function reads, has" if is_name else f"{what} in a checkpoint have"
    raise RuntimeError(
        f"{subject} changed since the function ran. PyTorch would recompute with the change. "
        "Pass the value as an argument, or change it after backward."
    )
