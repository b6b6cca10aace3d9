"""The snapshots of one call of a checkpointed function. A later change to any of them calls for a second run."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any
from weakref import ref

from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.core.gradients import history
from lazygrad.core.gradients.checkpointing import Checkpointing
from lazygrad.core.gradients.summaries import are_equivalent, summaries_of
from lazygrad.core.overriding import protocol
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.engine.memory.remat import refills
from lazygrad.engine.recorder import thread
from lazygrad.graph.dtypes import Defaults
from lazygrad.nn.modules.hooks import Hooked, every_module
from lazygrad.nn.modules.listeners import call_listeners
from lazygrad.nn.modules.tables import attributes_of
from lazygrad.tensors.state import tensors_in
from lazygrad.utils.python_state.layers import snapshot_of_layer
from lazygrad.utils.python_state.scopes import Scope, is_installed, is_searched
from lazygrad.utils.python_state.search import search, search_again, unwrapped, widen
from lazygrad.utils.python_state.second_run import Call
from lazygrad.utils.python_state.snapshots import IGNORED, OfSpec, Place, Snapshot, differs, is_dense, weakly
from lazygrad.utils.python_state.watching import Watch
from lazygrad.weak import WeakKeys

_NO_CODE, _UNWATCHED = Scope(), contextlib.nullcontext()


class PythonState:
    """One call of a checkpointed function, and what it could read. Its own changes are side effects, and no fault."""

    _living: WeakKeys[PythonState, None] = WeakKeys()

    def __init__(self, is_reentrant: bool) -> None:
        self._is_reentrant = is_reentrant
        self._is_whole = is_reentrant  # or one inside it is. PyTorch then takes the whole history from the second run.
        self._call: Call | None = None  # if it can be repeated
        self._tape, self._start, self._outside = thread.tape, history.next_serial(), dict[int, Any]()
        self._snapshots: list[tuple[Snapshot, Scope]] = []
        self._written: list[Snapshot] = []  # of attributes that it may set, whether or not it reads them
        self._frozen: list[ref[Tensor]] = []  # what it could read that required no gradient
        self._modules: dict[int, Hooked] = {}  # that it has called
        self._searched: set[Hashable] = set()  # the keys of the scopes so far
        self._left: dict[Place, Any] = {}  # what this call, or a later checkpointed one, has left where it wrote
        self._writers: set[tuple[Place, Scope | None]] = set()  # with the later call's code, or None for this call
        self._partial: dict[Scope, list[tuple[Any, ...]]] = {}  # the arguments of the searches that left code out
        self._watch: Watch | None = None

    def run(self, call: Call) -> tuple[Any, Checkpointing]:
        """Call the function, and drop what it has saved. The `Checkpointing` keeps its gradient nodes alive."""
        inputs = tensors_in([call.args, call.kwargs])
        self._outside = {id(x): x for x in (*call.args, *call.kwargs.values())}
        call_listeners.append(self)
        try:
            self._search(call.function, call.args, call.kwargs)
            with call.draws, Checkpointing(self, self._is_reentrant) as checkpointing:
                result = call.function(*call.args, **call.kwargs)
                self._note_side_effects()
                self._call = call if call.is_repeatable() else None
                checkpointing.drop_saved(inputs, tensors_in(result))
        finally:
            call_listeners.remove(self)
            if self._watch is not None:
                self._watch.stop()
            self._partial, self._outside, self._written = {}, {}, []
        self._summaries = summaries_of(checkpointing.nodes, checkpointing.ends, checkpointing.start, self._is_whole)
        return result, checkpointing

    def _search(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_forward: bool = False) -> None:
        with current_tracer().suspended(), _UNWATCHED if self._watch is None else self._watch.paused():
            found = search(function, args, kwargs, self._outside, is_forward)
            more = [search_again(key, x, self._outside) for x in found.returned for key in self._searched]
        if found.scope.unread:
            self._partial.setdefault(found.scope, []).append((function, args, kwargs, is_forward))
            self._watch = self._watch or Watch()
        self._searched.add(found.key)
        for each in found, *more:
            self._snapshots += zip(each.snapshots, repeat(each.scope))
            self._written += each.written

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
        function = inspect.unwrap(unwrapped(hook)[0])
        is_python = type(function) is types.FunctionType
        is_own = is_python and not is_searched(function.__globals__.get("__name__"))  # as those of a sharded model
        if is_own or thread.tape is not self._tape:
            return run(*arguments)
        if not (is_python and is_installed(function.__code__)):
            self._search(hook, arguments, {})
            return run(*arguments)
        before, result = _marks(arguments), run(*arguments)
        if (result is not None and result is not arguments[-1]) or before != _marks(arguments):
            self._search(hook, arguments, {})
        return result

    def _note_side_effects(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            while widened := [scope for scope in self._partial if widen(scope, self._watch.codes)]:
                for arguments in [x for scope in widened for x in self._partial.pop(scope)]:
                    self._search(*arguments)
        left, writers = dict[Place, Any](), set[tuple[Place, Scope]]()
        with current_tracer().suspended():
            for snapshot, scope in (*self._snapshots, *zip(self._written, repeat(_NO_CODE))):
                if changes := snapshot.changes():
                    # A value may have the last step's history, whose checkpoint would hold the step before it.
                    left |= {
                        snapshot.place(key): IGNORED if _is_swapped(x) else weakly(x) for key, x in changes.items()
                    }
                    writers.update((snapshot.place(key), scope) for key in changes)
                    snapshot.forget(changes)
            self._settings = self._present_settings()
        self._living[self] = None
        self._writers.update(zip(left, repeat(None)))
        for state in self._living if left else ():
            state._left |= left
            state._writers |= writers

    def _present_settings(self) -> dict[str, Any]:
        """What lazygrad itself reads in the function."""
        are_all_hooked = every_module._lazygrad_has_hooks
        hooked = [x for x in self._modules.values() if are_all_hooked or x._lazygrad_has_hooks]
        tables = [y for x in hooked for z in (every_module, x) for y in (z._forward_pre_hooks, z._forward_hooks)]
        hooks = [item for table in tables for item in table.items()]
        return {"_forward_hooks": hooks, "TorchFunctionMode": protocol.state.modes, "default_dtype": Defaults.floating}

    def keep_tensors(self, storages: Container[Storage]) -> None:
        """Let go of other tensors, whose elements no recomputation reads."""
        with current_tracer().suspended():
            for snapshot, _ in self._snapshots:
                values = snapshot.values
                for n in compress(count(), map(issubclass, map(type, values), repeat(TensorBase))):
                    if _is_swapped(x := values[n]) or not is_dense(x):
                        values[n] = IGNORED if _is_swapped(x) else weakly(x)
                        continue
                    if not x._wants_gradient:
                        self._frozen.append(ref(x))
                    if x._storage not in storages:
                        values[n] = weakly(x) if self._sends_gradient_to(x) else OfSpec(x._spec)

    def _sends_gradient_to(self, x: Tensor) -> bool:
        """Whether it is a tensor from outside, whose gradient would go to one that had taken its place."""
        is_outside = type(x._result_of) is not tuple or x._result_of[0].serial < self._start
        return self._is_reentrant and x._wants_gradient and is_outside

    def defer_to(self, outer: Any) -> None:
        """Leave the check to that checkpoint, whose activations the arguments are, unless it has changed the state."""
        outer._is_whole |= self._is_whole
        if not self._suspects():
            outer._snapshots += self._snapshots
            outer._frozen += self._frozen
            outer._writers |= self._writers
            outer._left = self._left | outer._left
            self._call, self._snapshots, self._frozen, self._settings = None, [], [], {}

    def _suspects(self) -> list[str]:
        """The names of what has changed since the function returned."""
        with current_tracer().suspended():
            names = [
                snapshot.label(key)
                for snapshot, scope in self._snapshots
                for key, x in snapshot.changes().items()
                if not self._is_side_effect(snapshot.place(key), scope, x)
            ]
            present = self._present_settings()
            names += [name for name, x in self._settings.items() if differs(x, present[name])]
            return names + ["requires_grad" for r in self._frozen if (x := r()) is not None and self._is_unfrozen(x)]

    def _is_unfrozen(self, x: Tensor) -> bool:
        """Whether a second run may give it a gradient, or save more for it. A write with history is checked apart."""
        return x._wants_gradient and (self._is_whole or x._result_of is None)

    def _is_side_effect(self, place: Place, scope: Scope, x: Any) -> bool:
        is_written = (place, None) in self._writers or (place, scope) in self._writers
        return is_written and not differs(self._left[place], x)

    def check_unchanged(self) -> None:
        if not (names := self._suspects()):
            return
        error = RuntimeError(
            f"`{'` or `'.join([*dict.fromkeys(names)][:8])}`, which a checkpointed function reads, has changed since "
            "the function ran. PyTorch would recompute with the change. Pass the value as an argument, or change it "
            "after backward."
        )
        try:
            if self._call is not None and self._does_the_same(self._call):
                return
        except Exception as cause:
            raise error from cause
        raise error

    def _does_the_same(self, call: Call) -> bool:
        current_tracer().give_up("Python state that a checkpointed function reads changed before the backward pass")
        if is_tracing() or mode.levels:
            return False
        with call.again():
            second = PythonState(self._is_reentrant)
            _kept = second.run(Call(call.function, call.args, call.kwargs))  # or its saved values would die
        return are_equivalent(self._summaries, second._summaries, self._is_whole)


def _is_swapped(x: Any) -> bool:
    """Whether it may be a whole weight of a sharded model, or a stand-in for one. A shard will take its place."""
    if not is_dense(x):
        return issubclass(type(x), TensorBase) and x._entries is None
    return bool(refills) and type(x._storage) is Storage and x._storage.value in refills


def _marks(arguments: Sequence[Any]) -> list[int]:
    """Numbers that change if a hook writes to one of its tensors, or sets an attribute of its module."""
    with current_tracer().suspended():
        versions = [x._storage.version for x in tensors_in(arguments[1:]) if is_dense(x)]
        return [*versions, *map(id, attributes_of(arguments[0]).values())]
