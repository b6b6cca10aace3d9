"""The jitted function, which finds the replay for a call or traces one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lazygrad.cache import BoundedCache
from lazygrad.core import autocast
from lazygrad.core.aliasing import writes
from lazygrad.core.base import mode
from lazygrad.core.device import device, device_name
from lazygrad.core.gradients.packing import hooked
from lazygrad.core.layout import layouts
from lazygrad.core.overriding import protocol
from lazygrad.engine import diagnostics, recorder
from lazygrad.engine.record import effects
from lazygrad.graph.dtypes import Defaults, DType
from lazygrad.settings import settings
from lazygrad.tracing import hooks
from lazygrad.tracing.budget import Budget
from lazygrad.tracing.builder import ReplayBuilder
from lazygrad.tracing.flattening import Flattened, Leaves
from lazygrad.tracing.monitor import CallMonitor
from lazygrad.tracing.namespaces import is_tensor_state
from lazygrad.tracing.numbers import TracedNumber, plain, put_numbers_back, same_number
from lazygrad.tracing.origins import is_value
from lazygrad.tracing.reads import HOOKS, Reads
from lazygrad.tracing.replay import Replay
from lazygrad.tracing.snapshots import hand_over, snapshot, with_batches
from lazygrad.tracing.tracer import JitTracer

MAX_SIGNATURES = 64  # of one function
MAX_REPLAYS = 16  # for one signature
REFUSAL_COST = 4  # in traces. A first call or two may set up state, but a function that keeps on is not replayable.

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _Signature:
    """The calls whose arguments have the same containers, shapes and dtypes, and differ only in values."""

    numbers: list[Any]  # the number arguments of the first call
    replays: list[Replay] = field(default_factory=list)  # the latest first
    changing: set[int] = field(default_factory=set)  # the places of the number arguments that have differed
    used: set[int] = field(default_factory=set)  # those of them that Python has computed with
    left_tensors: bool = False  # whether the last trace left new tensors in Python's state
    budget: Budget = field(default_factory=lambda: Budget(MAX_REPLAYS + REFUSAL_COST))


def jit(fn: Callable[P, R]) -> Callable[P, R]:
    """Run `fn` as one plan, and replay that plan in later calls without running its Python.

    A change in the Python state that it reads traces it again, and a function that cannot be replayed runs as plain
    Python. Reading a tensor's values inside it is an error.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    signatures: BoundedCache[Any, _Signature] = BoundedCache(MAX_SIGNATURES)
    budget, name = Budget(2 * MAX_SIGNATURES), getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        tape, handlers = recorder.thread.tape, protocol.state
        if tape.trace is not None or settings.eager or mode.observer is not None or mode.levels:
            return fn(*args, **kwargs)
        if handlers.modes or handlers.tracer is not None or (hooked and mode.saved_hooks is not None):
            return fn(*args, **kwargs)
        if effects.tapes:
            effects.launch_pending()  # they come before the function's own, and are no part of its replay
        if args or kwargs:
            given = Leaves()
            structure = given.take((args, kwargs))
        else:
            given, structure = _NO_LEAVES, _NO_ARGUMENTS
        key = (structure, tape, _modes())
        signature = signatures.get(key) or signatures.put(key, _Signature(given.numbers))
        tensors = given.tensors
        if signature.replays and any(map(_sharing, tensors)):
            tensors = with_batches(tensors, snapshot)
        for replay in signature.replays:
            if tensors is not given.tensors and not replay.conditions.allow_snapshots(tensors, given.tensors):
                continue
            if found := replay.conditions.match(tensors, given.numbers):
                signature.budget.credit += 1
                budget.credit += 1
                return replay.run(*found, given.numbers, given.tensors)
        if not (_are_traceable(given.tensors) and signature.budget.allows_trace() and budget.allows_trace()):
            return fn(*args, **kwargs)
        if settings.debug and signature.replays and not (guards := signature.replays[0].conditions.guards).hold():
            diagnostics.jit_says(f"{guards.first_changed()} has changed since {name} was traced")
        result, refusal = _trace(fn, Flattened((args, kwargs)), signature)
        diagnostics.traced(name, refusal)
        if signature.budget.spend(1 if refusal is None else REFUSAL_COST) | budget.spend(1):
            diagnostics.jit_says(f"{name} is traced too often to gain, so it now runs as plain Python")
        return result

    return jitted


_sharing = attrgetter("_storage.shared")
_NO_LEAVES = Leaves()
_NO_ARGUMENTS = _NO_LEAVES.take(((), {}))


def _are_traceable(tensors: list[Any]) -> bool:
    return not (
        protocol.is_overridden(tensors)
        or any(x._storage.is_indirect or x._spec.device == recorder.META for x in tensors)
    )


def _modes() -> tuple[Any, ...]:
    defaults = Defaults.floating, device_name(), settings.numerics
    return mode.grad, mode.inference, defaults, *autocast.state.dtypes.items()


def _trace(fn: Callable[..., Any], given: Flattened, signature: _Signature) -> tuple[Any, str | None]:
    """Trace one call. Returns the function's result, and why it cannot be replayed, if it cannot."""
    trace = JitTracer(_traced_numbers(given.numbers, signature))
    tensors = with_batches(given.tensors, trace.snapshot_batch)
    before = [
        dict(x._instance_dict) if x is not original else None
        for x, original in zip(tensors, given.tensors, strict=True)
    ]
    try:
        returned = _run(fn, given, tensors, trace)
        with writes.lock, recorder.lock:
            result = _finish(trace, returned, given.tensors, signature)
    finally:
        trace.release()
        for original, x, state in zip(given.tensors, tensors, before, strict=True):
            if state is not None:
                hand_over(x, state, original)
    if trace.refusal is not None:
        put_numbers_back(trace.numbers)
    recorder.limit_growth()
    return result, trace.refusal


def _finish(trace: JitTracer, made: Flattened, arguments: list[Any], signature: _Signature) -> Any:
    """Compute what the function recorded, keep a replay of it if possible, and return its result."""
    if trace.has_given_up:
        trace.restore_sources()
        originals = {
            id(source.tensor._instance_dict): x for x, source in zip(arguments, trace.sources.values(), strict=False)
        }
        tensors = [originals.get(id(x._instance_dict), trace.original_of(x)) for x in made.tensors]
        return made.rebuild(tensors, list(map(plain, made.numbers)))
    builder = ReplayBuilder(trace, made)
    # Tensors that a first call leaves behind are usually state that it set up, which later calls will find.
    left_before, signature.left_tensors = signature.left_tensors, bool(trace.living())
    if signature.left_tensors and not left_before:
        trace.refuse("it left new tensors in Python's state")
    builder.compute()
    signature.used |= {place for place, x in enumerate(trace.numbers) if type(x) is TracedNumber and x.is_used}
    if trace.refusal is None:
        signature.replays, signature.left_tensors = [builder.replay, *signature.replays[: MAX_REPLAYS - 1]], False
    return builder.result(arguments)


def _close_guards(trace: JitTracer, reads: Reads) -> None:
    reads.close()
    trace.refusal = trace.guards.close() or trace.refusal
    used = {id(x) for source in trace.sources.values() for x in (source.original, source.captured)}
    trace.guards.loosen(reads.bare_tensors - used, used)


def _check_boundary(trace: JitTracer, reads: Reads, arguments: list[Any], made: Flattened) -> None:
    """Refuse a trace that takes or returns what a replay cannot."""
    for x in made.objects:
        if not (is_value(x) or id(x) in reads.reached or _is_constant(x)):
            trace.refuse(f"it returned a new {type(x).__name__}, which is no tuple, list, dict or dataclass")
    for name in {name for x in arguments for name in x._instance_dict}:
        if name in HOOKS or (name in reads.attributes and not is_tensor_state(name)):
            trace.refuse(f"a tensor that it is given has the attribute {name}")
    for x in made.tensors:
        if id(x) in trace.made and (protocol.has_handler(type(x)) or not all(map(is_tensor_state, x._instance_dict))):
            trace.refuse("it returned a tensor that has attributes or a __torch_function__")
    if any(group in reads.reached for group, _ in trace.changed_settings):
        trace.refuse("it holds a parameter group other than through `optimizer.param_groups`")


def _is_constant(x: Any) -> bool:
    """Whether it is one of lazygrad's constants, such as a device, a dtype or a memory format."""
    return isinstance(x, device | DType) or type(x).__module__ == layouts.__name__


def _traced_numbers(numbers: list[Any], signature: _Signature) -> list[Any]:
    """A number stays plain until it is seen to change, and again once Python is seen to compute with it."""
    signature.changing |= {place for place, x in enumerate(numbers) if not same_number(x, signature.numbers[place])}
    return [TracedNumber(x) if place in signature.changing - signature.used else x for place, x in enumerate(numbers)]


def _checked(objects: list[Any]) -> list[Any]:
    for x in objects:
        if isinstance(x, np.ndarray | set | list | dict | bytearray):
            raise TypeError(
                f"jit: a change in an argument of type {type(x).__name__} would go unnoticed. Pass tensors, numbers, "
                "and plain tuples, lists, dicts or dataclasses of them."
            )
    return objects


def _run(fn: Callable[..., Any], given: Flattened, tensors: list[Any], trace: JitTracer) -> Flattened:
    """Run the function's Python on copies of its containers, and return its result."""
    tape, before, after = recorder.thread.tape, Leaves(), Leaves()
    roots = [fn, *_checked(given.objects), *given.classes]
    monitor, modes = CallMonitor(trace), _modes()
    trace.monitor = monitor
    args, kwargs = arguments = given.rebuild(trace.take_arguments(tensors), trace.numbers)
    before.take(arguments)
    try:
        with hooks.installed():
            with monitor.running(roots):
                tape.trace, trace.is_listening = trace, True
                returned = fn(*args, **kwargs)
            made = Flattened(returned)
            for x in () if trace.has_given_up else made.tensors:
                trace.source_of(x)
            if any(x._spec.device == recorder.META for x in made.tensors):
                trace.give_up("it makes a tensor on the meta device")
        if len(trace.numerics) > 1:
            raise RuntimeError("jit: a function is one plan, so TF32 and determinism cannot differ between its parts.")
        after.take(arguments)
        if list(map(id, before.tensors + before.numbers)) != list(map(id, after.tensors + after.numbers)):
            raise RuntimeError(
                "jit: the function changed a list, dict or dataclass that it was given, and it is given a copy. "
                "Return the new values, or write to the tensors in place."
            )
        trace.is_listening = False
        _close_guards(trace, monitor.reads)
        _check_boundary(trace, monitor.reads, tensors, made)
    except BaseException:
        trace.is_listening = False
        trace.restore_sources()
        raise
    finally:
        tape.trace, trace.monitor = None, None
    if _modes() != modes:
        trace.refuse("it changed the grad mode, the default dtype or device, TF32 or autocast")
    return made
