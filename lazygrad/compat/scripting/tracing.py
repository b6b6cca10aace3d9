"""`torch.jit.trace`: a function or a module that repeats the operations of one run."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import lazygrad
from lazygrad.compat.scripting.containers import leaves, mapped
from lazygrad.compat.scripting.functions import ScriptFunction
from lazygrad.compat.scripting.modules import ScriptModule, without_hooks
from lazygrad.compat.scripting.recording import record
from lazygrad.core.overriding import protocol
from lazygrad.nn import Module
from lazygrad.tensors.tensor import Tensor


class TracerWarning(Warning):
    """A trace does not give what its function gives."""


class TracingCheckError(Exception):
    """Two traces of a function made different calls."""


def is_tracing() -> bool:
    return protocol.state.tracer is not None


class _Trace:
    """A recorded call. It reads the parameters and buffers of the module that it is run for, by their names."""

    def __init__(self, function: Callable[..., Any], module: Module | None, example: Any, by_keyword: bool) -> None:
        parameters = _parameter_names(module.forward if module is not None and function is module else function)
        args, kwargs = _arguments(example, by_keyword)
        if strange := [type(x).__name__ for x in leaves((args, kwargs)) if not isinstance(x, Tensor)]:
            raise RuntimeError(f"trace: the example inputs must be tensors, or containers of them, not {strange[0]}")
        members = {} if module is None else dict((*module.named_parameters(), *module.named_buffers()))
        seen = set(map(id, members.values()))

        def distinct(x: Tensor) -> Tensor:
            x = x.view_as(x) if id(x) in seen else x
            seen.add(id(x))
            return x

        args, kwargs = mapped(distinct, (args, kwargs))
        self.names = [*parameters, *[""] * len(args)][: len(args)]
        self.names += sorted(kwargs, key=lambda name: parameters.index(name) if name in parameters else len(parameters))
        given = [*args, *(kwargs[name] for name in self.names[len(args) :])]
        self.members, self.form = list(members), mapped(lambda _: None, given)
        self.recording = record(lambda: function(*args, **kwargs), [*leaves(given), *members.values()])

    def __call__(self, module: Module | None, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self.names) or sorted(kwargs) != sorted(self.names[len(args) :]):
            raise RuntimeError(
                f"the trace takes the {len(self.names)} arguments {self.names}, but got {len(args)} and {[*kwargs]}"
            )
        inputs = _matched(self.form, [*args, *(kwargs[name] for name in self.names[len(args) :])])
        return self.recording.run([*inputs, *(operator.attrgetter(name)(module) for name in self.members)])


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _arguments(example: Any, by_keyword: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if by_keyword:
        return (), dict(example)
    return (example,) if isinstance(example, Tensor | dict) else tuple(example), {}


def _matched(form: Any, given: Any) -> list[Tensor]:
    """The tensors in `given`, in the order that the example's had."""
    if form is None and isinstance(given, Tensor):
        return [given]
    if isinstance(form, dict) and isinstance(given, Mapping) and form.keys() <= given.keys():
        return [x for key in form for x in _matched(form[key], given[key])]
    if isinstance(form, list | tuple) and isinstance(given, list | tuple) and len(form) == len(given):
        return [x for pair in zip(form, given, strict=True) for x in _matched(*pair)]
    wanted = "a tensor" if form is None else f"a {type(form).__name__} with the example's {len(form)} items"
    raise RuntimeError(f"the trace takes {wanted}, but got this {type(given).__name__}")


def _check(
    first: _Trace, function: Any, module: Module | None, examples: Iterable[Any], by_keyword: bool, tolerance: float
) -> None:
    """Trace again and compare. It runs the function as often as PyTorch does, which shows in a batch norm's state."""
    for example in examples:
        copies = functools.partial(mapped, lambda x: x.detach().clone().requires_grad_(x.requires_grad), example)
        second = _Trace(function, module, copies(), by_keyword)
        if [x.function for x in first.recording.steps] != [x.function for x in second.recording.steps]:
            raise TracingCheckError("two traces of the function made different calls: pass check_trace=False to go on")
        results = []
        for run in (functools.partial(first, module), function, functools.partial(second, module)):
            args, kwargs = _arguments(copies(), by_keyword)
            results.append(leaves(run(*args, **kwargs)))
        if not all(_are_close(results[0], other, tolerance) for other in results[1:]):
            warnings.warn("the trace's result is not that of the function", TracerWarning, stacklevel=3)


def _are_close(ours: Sequence[Tensor], theirs: Sequence[Any], tolerance: float) -> bool:
    pairs = zip(ours, map(lazygrad.as_tensor, theirs), strict=False)
    return all(a.shape == b.shape and a.allclose(b.to(a), tolerance, 1e-5, equal_nan=True) for a, b in pairs)


def trace(
    func: Any,
    example_inputs: Any = None,
    optimize: Any = None,
    check_trace: bool = True,
    check_inputs: Iterable[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    example_kwarg_inputs: Any = None,
    _store_inputs: bool = True,
) -> Any:
    if isinstance(func, ScriptModule | ScriptFunction):
        return func
    by_keyword = example_inputs is None
    example = example_kwarg_inputs if by_keyword else example_inputs
    if example is None:
        raise RuntimeError("trace needs example_inputs, or a dict as example_kwarg_inputs")
    owner = getattr(func, "__self__", func)
    if isinstance(owner, Module):
        if owner is not func and func.__name__ != "forward":
            raise AttributeError(f"trace takes only a module's forward: use trace_module for {func.__name__}")
        checks = check_inputs and [{"forward": x} for x in check_inputs]
        return trace_module(owner, {"forward": example}, None, check_trace, checks, check_tolerance, strict, by_keyword)
    traced = _Trace(func, None, example, by_keyword)
    if check_trace:
        _check(traced, func, None, check_inputs or [example], by_keyword, check_tolerance)

    @functools.wraps(func, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def replay(*args: Any, **kwargs: Any) -> Any:
        return traced(None, *args, **kwargs)

    return ScriptFunction(replay)


def trace_module(
    mod: Module,
    inputs: Mapping[str, Any],
    optimize: Any = None,
    check_trace: bool = True,
    check_inputs: Iterable[Mapping[str, Any]] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    example_inputs_is_kwarg: bool = False,
    _store_inputs: bool = True,
) -> Any:
    """Trace each method that `inputs` names, with the example that it gives."""
    if not isinstance(mod, Module) or not isinstance(inputs, Mapping):
        raise AttributeError("trace_module takes a module, and a dict from the names of its methods to their inputs")
    if isinstance(mod, ScriptModule):
        return mod
    traces = {}
    for name, example in inputs.items():
        method = mod if name == "forward" else getattr(mod, name)
        traces[name] = _Trace(method, mod, example, example_inputs_is_kwarg)
        if check_trace:
            examples = [x[name] for x in check_inputs or [inputs] if name in x]
            _check(traces[name], method, mod, examples, example_inputs_is_kwarg, check_tolerance)
    traced = without_hooks(mod)
    traced._traces = traces
    return traced
