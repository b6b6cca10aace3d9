"""Hears of each Python function that a trace runs, through `sys.setprofile`, and has `Reads` guard what it names."""

from __future__ import annotations

import contextlib
import gc
import logging
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lazygrad.core.tracer import Watched
from lazygrad.cpython import collector
from lazygrad.tracing.namespaces import Slot, slots_of, table_of
from lazygrad.tracing.origins import Origin, asks_outside, is_dependency, is_programs, origin_of
from lazygrad.tracing.reads import MAX_GUARDS, Reads
from lazygrad.tracing.uses import Use, uses_of

if TYPE_CHECKING:
    from lazygrad.tracing.tracer import JitTracer


class CallMonitor:
    def __init__(self, trace: JitTracer) -> None:
        self.trace, self.reads = trace, Reads(trace.guards, trace.refuse)
        self._frames: dict[types.FrameType, bool] = {}  # the program's open frames, and whether each is reflective
        self._ignoring: types.FrameType | None = None  # all calls are ignored until this frame returns
        self._opened: set[int] = set()  # the ids of the objects whose attributes are all guarded
        self._own_files: set[str] = set()

    @contextlib.contextmanager
    def running(self, roots: Iterable[Any]) -> Iterator[None]:
        self.reads.reach(random.random.__self__, "random")  # type: ignore[attr-defined]
        self.reads.reach(np.random.rand.__self__, "numpy.random")  # type: ignore[attr-defined]
        for x in roots:
            self.reads.reach(x, "an argument")
        previous, hook = sys.getprofile(), self._event
        with collector.stopped():  # its callbacks and finalizers would pass for the function's own code
            sys.setprofile(hook)
            try:
                yield
            finally:
                if sys.getprofile() is not hook:
                    self.trace.refuse("a profiler took over while it ran")
                elif hasattr(previous, "enable"):  # cProfile's is not a function
                    previous.enable()  # type: ignore[union-attr]
                else:
                    sys.setprofile(previous)
                self._frames.clear()

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """The profile hook. Nearly all events are in lazygrad's own code, and must pass quickly."""
        if event == "call":
            if self._ignoring is None and self.trace.is_listening and frame.f_code.co_filename not in self._own_files:
                self._enter(frame)
        elif frame in self._frames or frame is self._ignoring:
            if event == "return":
                self._leave(frame, argument)
            elif frame not in self._frames:
                return
            elif argument is print:  # Jupyter's stream is written in Python, and reads the clock
                self._ignoring = frame if event == "c_call" else None
            elif event == "c_call" and asks_outside(argument):
                self.trace.refuse(f"it called {argument.__name__}, whose answer may differ in each call")

    def _leave(self, frame: types.FrameType, result: Any) -> None:
        with self.trace.suspended():
            if frame is self._ignoring:
                self._ignoring = None
                if isinstance(result, types.ModuleType):  # from `import_module`
                    self.reads.reach(result, result.__name__)
                elif isinstance(result, logging.Logger):
                    self.reads.reach(result, result.name)
            else:
                del self._frames[frame]
                if frame.f_back is not None and self._frames.get(frame.f_back):
                    self._open([result], frame.f_back.f_code)

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if (origin := origin_of(module)) is Origin.OWN:
            if not code.co_filename.startswith("<"):  # which code of any origin may have
                self._own_files.add(code.co_filename)
        elif self.trace.refusal is not None:
            return
        elif origin is Origin.IGNORED:
            self._ignoring = frame
        elif origin is Origin.LOADING:
            self.trace.refuse("it took data from a loader, a sampler or a file")
        elif origin is Origin.TRUSTED:
            if frame.f_back in self._frames:
                self._frames[frame] = False
                self.reads.uses_numpy |= module.startswith("numpy")
        elif frame.f_back in self._frames or not is_dependency(module) or self.reads.knows(code):
            with self.trace.suspended():
                if not self.reads.knows(code) and not self._is_programs(frame.f_back):
                    self._reach_callback(frame)
                self.reads.enter(code, frame.f_globals)
                uses = uses_of(code)
                self._frames[frame] = uses.is_reflective
                if uses.is_reflective:
                    self._open([*frame.f_locals.values(), *map(frame.f_globals.get, uses.variables)], code)

    def _is_programs(self, frame: types.FrameType | None) -> bool:
        return frame is not None and frame in self._frames and is_programs(frame.f_globals.get("__name__"))

    def _reach_callback(self, frame: types.FrameType) -> None:
        """Reach a function that a library calls and was given before the trace, such as a registered rule."""
        code = frame.f_code
        functions = [x for x in gc.get_referrers(code) if type(x) is types.FunctionType]
        for x in *functions, frame.f_locals.get("self"):
            self.reads.reach(x, code.co_name)

    def _open(self, objects: list[Any], code: types.CodeType) -> None:
        """Guard all attributes of these objects and of what they hold, since code that uses `getattr` may read any."""
        names = uses_of(code).attributes
        seen: dict[int, Any] = {}
        while objects and len(seen) < MAX_GUARDS:
            x = objects.pop()
            if id(x) in seen or type(x) in (int, float, str, bool, types.NoneType):
                continue
            seen[id(x)], kind = x, type(x)
            if kind in (list, tuple, set, deque):
                objects += x
            elif issubclass(kind, dict):
                objects += dict.values(x)
            if issubclass(kind, types.ModuleType) and is_dependency(str((table_of(x) or {}).get("__name__"))):
                continue
            if id(x) not in self._opened and id(x) in self.reads.namespaces:
                self._opened.add(id(x))
                for owner in x, *(x if issubclass(kind, type) else kind).__mro__:
                    for slot in self.reads.namespaces.get(id(owner), ()):
                        if _is_data(slot):
                            self.reads.use(slot, Use.READ)
            if id(x) in self.reads.namespaces or is_programs(kind.__module__) or issubclass(kind, Watched):
                objects += [slot.value for slot in slots_of(x, table_of(x)) if slot.name in names]

    def on_lookup(self, owner: Watched, name: str, is_own: bool, frame: types.FrameType) -> None:
        """Guard an attribute that `frame` looks up on a module, an optimizer or the like, or else on its class."""
        if self.trace.refusal is not None or self._ignoring is not None:
            return
        reads, by_program = self.reads, frame in self._frames
        reads.reach(owner, type(owner).__name__)
        if not is_own:
            if not by_program:  # the names in the program's code are guarded already
                holder = next((base for base in type(owner).__mro__ if name in vars(base)), object)
                for slot in reads.namespaces.get(id(holder), ()):
                    if slot.name == name:
                        reads.use(slot, Use.READ)
            return
        if name == "__dict__" or owner._is_guarded_whole:
            self._guard_whole(owner)
        if by_program or not (name == "__dict__" or owner._is_guarded_whole):
            before = self.trace.guards.watched[id(owner)].before  # type: ignore[union-attr]
            is_tally = by_program and uses_of(frame.f_code).attributes.get(name) is Use.TALLY
            for key in before if name == "__dict__" else [name] if name in before else []:
                if type(before[key]) is OrderedDict and not before[key]:  # each call of a module reads four such
                    self.trace.guards.note_steady(before[key])
                if key != "param_groups" or not owner._is_guarded_whole:  # it is shown as `TracedGroup`s
                    self._use(Slot(vars(owner), key, before[key]), Use.TALLY if is_tally else Use.READ, frame)

    def on_member(self, owner: Watched, name: str, frame: types.FrameType) -> None:
        """Guard a module's member, and that no registry which is searched earlier gains its name."""
        if self.trace.refusal is not None or self._ignoring is not None:
            return
        guards = self.trace.guards
        self.reads.reach(owner, type(owner).__name__)
        for key, table, before in guards.watched[id(owner)].registries:  # type: ignore[union-attr]
            guards.note_steady(table)
            guards.require_value(vars(owner), key, table)
            if name in before:
                self._use(Slot(table, name, before[name]), Use.READ, frame)
                return
            guards.require_absent(table, [name])

    def _use(self, slot: Slot, use: Use, frame: types.FrameType) -> None:
        """What a module holds is reached only now, so it was not yet there to open when a reflective frame began."""
        if self.reads.use(slot, use) and self._frames.get(frame):
            self._open([slot.value], frame.f_code)

    def _guard_whole(self, owner: Watched) -> None:
        guards = self.trace.guards
        if id(owner) not in guards.whole:
            guards.whole.add(id(owner))
            for table in owner._guarded_tables():
                for x in guards.require_contents(table, f"the state of {type(owner).__name__}"):
                    if callable(x):
                        self.reads.reach(x, "a hook")


def _is_data(slot: Slot) -> bool:
    """Whether it is neither Python's own bookkeeping nor a method, whose code is monitored if it runs."""
    is_method = type(slot.owner) is types.MappingProxyType and hasattr(type(slot.value), "__get__")
    return not (is_method or str(slot.name).startswith(("__", "_abc_")))
