"""Records the public calls that a function makes, and makes them again without its Python.

Branches, loops and Python's numbers stay as they were. Sizes follow the inputs: as in PyTorch they are tensors while
the function runs, so what is computed from them is recorded too.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import lazygrad
from lazygrad.autograd import Function
from lazygrad.compat.lacking import lacks
from lazygrad.compat.scripting.containers import leaves, mapped
from lazygrad.compat.scripting.modules import ScriptModule
from lazygrad.core import autocast
from lazygrad.core.overriding import entries, protocol, redirection
from lazygrad.core.overriding.routes import Unreported
from lazygrad.nn import Module
from lazygrad.tensors.tensor import Tensor

entries.register_in_place(vars(Function)["apply"].__func__, Unreported)

_SIZES = {Tensor.size, Tensor.numel, Tensor.nelement, lazygrad.numel, vars(Tensor)["shape"].fget}
_DATA = vars(Tensor)["data"].fget  # PyTorch's tracer takes its result for a constant
_FROM_DATA = {lazygrad.tensor, lazygrad.as_tensor, Tensor.new_tensor}  # and the sizes in a list given to these
_READS = {Tensor.__index__: operator.index, Tensor.__int__: int, Tensor.__float__: float, Tensor.__bool__: bool}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("neg", "eq", "ne", "lt", "le", "gt", "ge")


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


# What is computed from sizes alone stays on the host.
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, f"__{x}__"): getattr(operator, x) for x in (*_BINARY, *_OTHERS)},
    **{getattr(Tensor, f"__i{x}__"): getattr(operator, x) for x in _BINARY},
    **{getattr(Tensor, f"__r{x}__"): _reflected(getattr(operator, x)) for x in _BINARY},
}


@dataclass(frozen=True)
class _Slot:
    """The place of an input or of a step's result."""

    index: int
    as_tensor: bool = False  # it holds a number, where a tensor is needed


@dataclass
class _Layer:
    """A module that is an argument of a step, with its attributes as they were."""

    kind: type
    attributes: dict[str, Any]


@dataclass
class _Step:
    function: Callable[..., Any]
    arguments: Any  # the positional and the keyword ones
    results: list[int | None]  # a slot for each leaf
    autocast: dict[str, Any]
    gives_numbers: bool
    last_uses: list[int] = field(default_factory=list)


def _filled(template: Any, values: dict[int, Any]) -> Any:
    def fill(x: Any) -> Any:
        if isinstance(x, _Slot):
            return lazygrad.tensor(values[x.index], device="cpu") if x.as_tensor else values[x.index]
        if isinstance(x, _Layer):
            layer: Any = object.__new__(x.kind)
            vars(layer).update(mapped(fill, x.attributes))
            return layer
        return x

    return mapped(fill, template)


def _slots_in(template: Any) -> set[int]:
    found = leaves(template)
    return {x.index for x in found if isinstance(x, _Slot)}.union(
        *(_slots_in(x.attributes) for x in found if isinstance(x, _Layer))
    )


class Recording:
    """The steps that lead from a list of tensors to a result."""

    def __init__(self, steps: Sequence[_Step], output: Any) -> None:
        self.output, self.steps = output, []
        needed = _slots_in(output)
        for step in reversed(steps):
            if not step.gives_numbers or needed.intersection(step.results):
                touched = _slots_in(step.arguments) | {x for x in step.results if x is not None}
                step.last_uses = [*touched - needed]  # a value that is still held would have to be stored
                needed |= touched
                self.steps.append(step)
        self.steps.reverse()

    def run(self, inputs: Sequence[Any]) -> Any:
        values, outside = dict(enumerate(inputs)), autocast.state.dtypes
        try:
            for step in self.steps:
                args, kwargs = _filled(step.arguments, values)
                autocast.state.dtypes = outside | step.autocast
                results = leaves(step.function(*args, **kwargs))
                if len(results) != len(step.results):
                    raise RuntimeError(
                        f"{step.function.__name__} gave {len(step.results)} results when it was traced, and now gives "
                        f"{len(results)}: trace with inputs of these sizes"
                    )
                values.update({slot: x for slot, x in zip(step.results, results, strict=True) if slot is not None})
                for slot in step.last_uses:
                    del values[slot]
        finally:
            autocast.state.dtypes = outside
        return _filled(self.output, values)


class _Tracer:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.steps: list[_Step] = []
        self.values: dict[int, Any] = dict(enumerate(inputs))  # by slot: a tensor, or the number of a size
        self.slots = {id(x): slot for slot, x in enumerate(inputs)}  # by the identity of what the function sees
        self.shown: list[Tensor] = []  # the tensors that stand for sizes, which must keep their identities
        self.storages = {x._storage for x in inputs}
        self.start = lazygrad.zeros(())._storage.value.serial

    def record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and note it."""
        protocol.state.tracer = None
        try:
            return self._record(function, args, kwargs)
        finally:
            protocol.state.tracer = self

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gives_numbers = function in _SIZES
        if function in _FROM_DATA:
            args = tuple(self._plain(x) if isinstance(x, list | tuple) else x for x in args)
        positional, keywords = self.template((args, kwargs))
        if args and self._is_size(args[0]):
            if function in _READS:
                return _READS[function](self._plain(args[0]))
            if function in _ON_NUMBERS and all(self._is_size(x) or isinstance(x, int | float) for x in args):
                function, gives_numbers = _ON_NUMBERS[function], True
            elif not _takes_sizes(function):
                positional = (_Slot(positional[0].index, as_tensor=True), *positional[1:])
        given, named = _filled((positional, keywords), self.values)
        # A layer is called itself, not as the copy that later runs get.
        result = function(*(x if isinstance(x, Module) else y for x, y in zip(args, given, strict=True)), **named)
        found = leaves(result)
        if function is _DATA or not (gives_numbers or result is None or any(isinstance(x, Tensor) for x in found)):
            return result
        slots = [self._add(x) if gives_numbers or isinstance(x, Tensor) else None for x in found]
        self.steps.append(_Step(function, (positional, keywords), slots, dict(autocast.state.dtypes), gives_numbers))
        if not gives_numbers:
            return result
        shown = iter([self._show(slot) for slot in slots if slot is not None])
        return mapped(lambda _: next(shown), result)

    def _add(self, x: Any) -> int:
        slot = len(self.values)
        self.values[slot] = x
        if isinstance(x, Tensor):
            self.slots[id(x)] = slot
            self.storages.add(x._storage)
        return slot

    def _show(self, slot: int) -> Tensor:
        self.shown.append(x := lazygrad.tensor(self.values[slot], device="cpu"))
        self.slots[id(x)] = slot
        return x

    def _is_size(self, x: Any) -> bool:
        return id(x) in self.slots and not isinstance(self.values[self.slots[id(x)]], Tensor)

    def _plain(self, x: Any) -> Any:
        return mapped(lambda leaf: self.values[self.slots[id(leaf)]] if self._is_size(leaf) else leaf, x)

    def template(self, x: Any, sizes_as_tensors: bool = False) -> Any:
        """`x` with a slot for each traced value in it."""

        def replace(leaf: Any) -> Any:
            if id(leaf) in self.slots:
                return _Slot(self.slots[id(leaf)], sizes_as_tensors and self._is_size(leaf))
            if isinstance(leaf, Tensor):
                self._check_constant(leaf)
            elif isinstance(leaf, Module) and not isinstance(leaf, ScriptModule):
                return _Layer(type(leaf), self.template(vars(leaf)))
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return mapped(replace, x)

    def _check_constant(self, x: Tensor) -> None:
        """Raise for a tensor made during the trace by no recorded call, since replays would get a stale value."""
        if x._storage not in self.storages and x._storage.shared is None and x._storage.value.serial > self.start:
            raise NotImplementedError(lacks(f"a way to trace the call that made a tensor of shape {tuple(x.shape)}"))
        self.storages.add(x._storage)


def _takes_sizes(function: Callable[..., Any]) -> bool:
    """Whether the first argument is something else than a tensor, as that of `zeros` is."""
    first = next(iter(inspect.signature(function).parameters), None)
    return first not in ("self", "input") and not function.__qualname__.startswith("Tensor.")


def record(call: Callable[[], Any], inputs: Sequence[Tensor]) -> Recording:
    """Run `call`, and give what it computes from the inputs, which must be distinct."""
    tracer, outer = _Tracer(inputs), protocol.state.tracer
    redirection.hold()
    protocol.state.tracer = tracer
    try:
        result = call()
    finally:
        protocol.state.tracer = outer
        redirection.release()
    if strange := [type(x).__name__ for x in leaves(result) if not isinstance(x, Tensor)]:
        raise RuntimeError(f"a traced function must return tensors, or containers of them, not {strange[0]}")
    return Recording(tracer.steps, tracer.template(result, sizes_as_tensors=True))
