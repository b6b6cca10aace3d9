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
from lazygrad.core.device import device_name
from lazygrad.core.layout.strides import Forwarding
from lazygrad.core.overriding import protocol
from lazygrad.engine import diagnostics, recorder
from lazygrad.engine.record import effects
from lazygrad.graph.dtypes import Defaults
from lazygrad.settings import settings
from lazygrad.tracing import hooks, trees
from lazygrad.tracing.borrowing import hand_over, snapshot, with_batches
from lazygrad.tracing.budget import Budget
from lazygrad.tracing.conclude import Conclusion
from lazygrad.tracing.follower import Follower
from lazygrad.tracing.namespaces import is_tensor_state
from lazygrad.tracing.numbers import TracedNumber, put_numbers_back, same_number
from lazygrad.tracing.origins import is_value
from lazygrad.tracing.reads import HOOKS, Reads
from lazygrad.tracing.replay import Replay
from lazygrad.tracing.trace import Trace

MAX_FORMS = 64  # of the arguments of one function
MAX_REPLAYS = 16  # for one form
REFUSAL_COST = 4  # in traces. A first call or two may set up state, but a function that keeps on is not replayable.

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _Form:
    """What is known of the calls whose arguments have one form."""

    numbers: list[Any]  # of the first
    replays: list[Replay] = field(default_factory=list)  # the latest first
    changing: set[int] = field(default_factory=set)  # number arguments that have differed
    used: set[int] = field(default_factory=set)  # those of them that Python has computed with
    left_tensors: bool = False  # the last trace did
    budget: Budget = field(default_factory=lambda: Budget(MAX_REPLAYS + REFUSAL_COST))


def jit(fn: Callable[P, R]) -> Callable[P, R]:
    """Run `fn` as one plan, and replay that plan in later calls without running its Python.

    A change in the Python state that it reads traces it again, and a function that cannot be replayed runs as plain
    Python. Reading a tensor's values inside it is an error.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    forms: BoundedCache[Any, _Form] = BoundedCache(MAX_FORMS)
    budget, name = Budget(2 * MAX_FORMS), getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        tape, handlers = recorder.thread.tape, protocol.state
        if tape.trace is not None or settings.eager or mode.observer is not None or mode.levels:
            return fn(*args, **kwargs)
        if handlers.modes or handlers.tracer is not None:
            return fn(*args, **kwargs)
        if effects.tapes:
            effects.launch_pending()  # they come before the function's own, and are no part of its replay
        if args or kwargs:
            given = trees.Leaves()
            shape = given.take((args, kwargs))
        else:
            given, shape = _NO_LEAVES, _NO_ARGUMENTS
        key = (shape, tape, _modes())
        form = forms.get(key) or forms.put(key, _Form(given.numbers))
        tensors = given.tensors
        if form.replays and any(map(_sharing, tensors)):
            tensors = with_batches(tensors, snapshot)
        for replay in form.replays:
            if tensors is not given.tensors and not replay.conditions.allow_snapshots(tensors, given.tensors):
                continue
            if found := replay.conditions.match(tensors, given.numbers):
                form.budget.credit += 1
                budget.credit += 1
                return replay.run(*found, given.numbers, given.tensors)
        if not (_are_traceable(given.tensors) and form.budget.allows_trace() and budget.allows_trace()):
            return fn(*args, **kwargs)
        if settings.debug and form.replays and not (guards := form.replays[0].conditions.guards).hold():
            diagnostics.jit_says(f"{guards.first_changed()} has changed since {name} was traced")
        result, refusal = _trace(fn, shape, given, form)
        diagnostics.traced(name, refusal)
        if form.budget.spend(1 if refusal is None else REFUSAL_COST) | budget.spend(1):
            diagnostics.jit_says(f"{name} is traced too often to gain, so it now runs as plain Python")
        return result

    return jitted


_sharing = attrgetter("_storage.shared")
_NO_LEAVES = trees.Leaves()
_NO_ARGUMENTS = _NO_LEAVES.take(((), {}))


def _are_traceable(tensors: list[Any]) -> bool:
    return not (protocol.is_overridden(tensors) or any(isinstance(x._storage, Forwarding) for x in tensors))


def _modes() -> tuple[Any, ...]:
    defaults = Defaults.floating, device_name(), settings.numerics
    return mode.grad, mode.inference, defaults, *autocast.state.dtypes.items()


def _trace(fn: Callable[..., Any], shape: trees.Form, given: trees.Leaves, form: _Form) -> tuple[Any, str | None]:
    """The function's result, and why it cannot be replayed, if it cannot."""
    trace = Trace(_followed(given.numbers, form))
    tensors = with_batches(given.tensors, trace.borrow_batch)
    before = [dict(vars(x)) if x is not original else None for x, original in zip(tensors, given.tensors, strict=True)]
    try:
        outcome = _run(fn, shape, tensors, trace)
        with writes.lock, recorder.lock:
            result = _conclude(trace, *outcome, given.tensors, form)
    finally:
        trace.give_back()
        for original, x, state in zip(given.tensors, tensors, before, strict=True):
            if state is not None:
                hand_over(x, state, original)
    if trace.refusal is not None:
        put_numbers_back(trace.numbers)
    recorder.limit_growth()
    return result, trace.refusal


def _conclude(trace: Trace, result: trees.Form, made: trees.Leaves, arguments: list[Any], form: _Form) -> Any:
    if trace.has_given_up:
        trace.restore_sources()
        originals = {id(vars(source.tensor)): x for x, source in zip(arguments, trace.sources.values(), strict=False)}
        tensors = [originals.get(id(vars(x)), trace.original_of(x)) for x in made.tensors]
        return trees.build(result, tensors, [x.value if type(x) is TracedNumber else x for x in made.numbers])
    conclusion = Conclusion(trace, result, made)
    # Tensors that a first call leaves behind are usually state that it set up, which later calls will find.
    left_before, form.left_tensors = form.left_tensors, bool(trace.living())
    if form.left_tensors and not left_before:
        trace.refuse("it left new tensors in Python's state")
    conclusion.compute()
    form.used |= {place for place, x in enumerate(trace.numbers) if type(x) is TracedNumber and x.is_used}
    if trace.refusal is None:
        form.replays, form.left_tensors = [conclusion.replay, *form.replays[: MAX_REPLAYS - 1]], False
    return conclusion.result(arguments)


def _close_guards(trace: Trace, reads: Reads) -> None:
    reads.close()
    trace.refusal = trace.guards.close() or trace.refusal
    used = {id(x) for source in trace.sources.values() for x in (source.original, source.captured)}
    trace.guards.loosen(reads.bare_tensors - used, used)


def _check_borders(trace: Trace, reads: Reads, arguments: list[Any], result: trees.Form, made: trees.Leaves) -> None:
    """Refuse a trace that takes or gives what a replay cannot."""
    for x in trees.fixed_parts(result):
        if not (is_value(x) or id(x) in reads.reached or trees.is_constant(x)):
            trace.refuse(f"it returned a new {type(x).__name__}, which is no tuple, list, dict or dataclass")
    for name in {name for x in arguments for name in vars(x)}:
        if name in HOOKS or (name in reads.attributes and not is_tensor_state(name)):
            trace.refuse(f"a tensor that it is given has the attribute {name}")
    for x in made.tensors:
        if id(x) in trace.made and (protocol.has_handler(type(x)) or not all(map(is_tensor_state, vars(x)))):
            trace.refuse("it returned a tensor that has attributes or a __torch_function__")
    if any((x[0] if type(x) is tuple else x) in reads.reached for x in trace.moved):
        trace.refuse("it holds a parameter group other than through `optimizer.param_groups`")


def _followed(numbers: list[Any], form: _Form) -> list[Any]:
    """A number stays plain until it is seen to change, and again once Python is seen to compute with it."""
    form.changing |= {place for place, x in enumerate(numbers) if not same_number(x, form.numbers[place])}
    return [TracedNumber(x) if place in form.changing - form.used else x for place, x in enumerate(numbers)]


def _checked(objects: list[Any]) -> list[Any]:
    for x in objects:
        if isinstance(x, np.ndarray | set | list | dict | bytearray):
            raise TypeError(
                f"jit: a change in an argument of type {type(x).__name__} would go unnoticed. Pass tensors, numbers, "
                "and plain tuples, lists, dicts or dataclasses of them."
            )
    return objects


def _run(
    fn: Callable[..., Any], shape: trees.Form, tensors: list[Any], trace: Trace
) -> tuple[trees.Form, trees.Leaves]:
    """The form of the function's result, and its leaves."""
    tape, before, after, made = recorder.thread.tape, trees.Leaves(), trees.Leaves(), trees.Leaves()
    roots = [fn, *_checked(trees.fixed_parts(shape)), *trees.classes(shape)]
    follower, modes = Follower(trace), _modes()
    trace.follower = follower
    args, kwargs = arguments = trees.build(shape, trace.take_arguments(tensors), trace.numbers)
    before.take(arguments)
    try:
        with hooks.installed():
            with follower.following(roots):
                tape.trace, trace.is_listening = trace, True
                returned = fn(*args, **kwargs)
            result = made.take(returned)
            for x in () if trace.has_given_up else made.tensors:
                trace.meet(x)
        if len(trace.numerics) > 1:
            raise RuntimeError("jit: a function is one plan, so TF32 and determinism cannot differ between its parts.")
        after.take(arguments)
        if list(map(id, before.tensors + before.numbers)) != list(map(id, after.tensors + after.numbers)):
            raise RuntimeError(
                "jit: the function changed a list, dict or dataclass that it was given, and it is given a copy. "
                "Return the new values, or write to the tensors in place."
            )
        trace.is_listening = False
        _close_guards(trace, follower.reads)
        _check_borders(trace, follower.reads, tensors, result, made)
    except BaseException:
        trace.is_listening = False
        trace.restore_sources()
        raise
    finally:
        tape.trace, trace.follower = None, None
    if _modes() != modes:
        trace.refuse("it changed the grad mode, the default dtype or device, TF32 or autocast")
    return result, made
