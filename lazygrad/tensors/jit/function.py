"""The jitted function, which finds the replay for a call or traces one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lazygrad.engine import diagnostics, effects, recorder
from lazygrad.engine.recent import Recent
from lazygrad.graph.dtypes import Defaults
from lazygrad.settings import settings
from lazygrad.tensors import autocast
from lazygrad.tensors.base import mode
from lazygrad.tensors.device import device_name
from lazygrad.tensors.jit import trees
from lazygrad.tensors.jit.conclude import Conclusion
from lazygrad.tensors.jit.guards import routes_from
from lazygrad.tensors.jit.numbers import Followed, same_number
from lazygrad.tensors.jit.replay import Replay
from lazygrad.tensors.jit.spies import spying
from lazygrad.tensors.jit.trace import Trace

MAX_FORMS = 64  # of the arguments of one function
MAX_REPLAYS = 16  # for one form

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


def jit(fn: Callable[P, R]) -> Callable[P, R]:
    """Run `fn` as one plan, and replay that plan in later calls without running its Python.

    It follows tensors, number arguments, optimizer settings and the attributes of modules. Other Python state is
    frozen. Reading a tensor's values inside it is an error.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    forms: Recent[Any, _Form] = Recent(MAX_FORMS)

    @functools.wraps(fn, updated=())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        tape = recorder.thread.tape
        if tape.trace is not None or settings.eager or mode.observer is not None:
            return fn(*args, **kwargs)
        if effects.tapes:
            effects.launch_pending()  # they come before the function's own, and are no part of its replay
        if args or kwargs:
            given = trees.Leaves()
            shape = given.take((args, kwargs))
        else:
            given, shape = _NO_LEAVES, _NO_ARGUMENTS
        key = (shape, tape, mode.grad, mode.inference, Defaults.floating, device_name(), *autocast.state.dtypes.items())
        form = forms.get(key) or forms.remember(key, _Form(given.numbers))
        for replay in form.replays:
            if found := replay.conditions.match(given.tensors, given.numbers):
                return replay.run(*found, given.numbers)
        return _trace(fn, shape, given, form)

    return jitted


_NO_LEAVES = trees.Leaves()
_NO_ARGUMENTS = _NO_LEAVES.take(((), {}))


def _trace(fn: Callable[..., Any], shape: trees.Form, given: trees.Leaves, form: _Form) -> Any:
    trace = Trace(_followed(given.numbers, form))
    routes = [route for start in (fn, *_checked(trees.fixed_parts(shape))) for route in routes_from(start)]
    trace.reachable = {id(value) for route in routes for _, value in route}
    result, made = _run(fn, shape, given.tensors, trace)
    trace.guards.require_routes(routes, {*trace.guards.watched, *trace.met()})
    del routes
    trace.refusal = trace.guards.close() or trace.refusal
    conclusion = Conclusion(trace, result, made)
    # Tensors that a first call leaves behind are usually state that it set up, which later calls will find.
    left_before, form.left_tensors = form.left_tensors, bool(trace.living())
    if form.left_tensors and not left_before:
        trace.refuse("it left new tensors in Python's state")
    if form.left_tensors and any(any(routes_from(x)) for x in trees.fixed_parts(result)):
        trace.refuse("it returned tensors inside an object that is no tuple, list, dict or dataclass")
    conclusion.compute()
    form.used |= {place for place, x in enumerate(trace.numbers) if type(x) is Followed and x.is_used}
    if trace.refusal is None:
        form.replays, form.left_tensors = [conclusion.replay, *form.replays[: MAX_REPLAYS - 1]], False
    diagnostics.traced(getattr(fn, "__name__", type(fn).__name__), trace.refusal)
    recorder.limit_growth()
    return conclusion.result()


def _followed(numbers: list[Any], form: _Form) -> list[Any]:
    """A number stays plain until it is seen to change, and again once Python is seen to compute with it."""
    form.changing |= {place for place, x in enumerate(numbers) if not same_number(x, form.numbers[place])}
    return [Followed(x) if place in form.changing - form.used else x for place, x in enumerate(numbers)]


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
    args, kwargs = arguments = trees.build(shape, trace.take_arguments(tensors), trace.numbers)
    before.take(arguments)
    try:
        with spying():
            tape.trace, trace.is_looking = trace, True
            result = made.take(fn(*args, **kwargs))
            for x in made.tensors:
                trace.meet(x)
        if len(trace.numerics) > 1:
            raise RuntimeError("jit: a function is one plan, so TF32 and determinism cannot differ between its parts.")
        after.take(arguments)
        if list(map(id, before.tensors + before.numbers)) != list(map(id, after.tensors + after.numbers)):
            raise RuntimeError(
                "jit: the function changed a list, dict or dataclass that it was given, and it is given a copy. "
                "Return the new values, or write to the tensors in place."
            )
    except BaseException:
        trace.restore_sources()
        raise
    finally:
        tape.trace, trace.is_looking = None, False
    return result, made
