"""Turns a formula over graph values into an operation on tensors that is traced once for each kind of call."""

from __future__ import annotations

import math
import numbers as abstract
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from lazygrad.cache import BoundedCache
from lazygrad.core.base import TensorBase
from lazygrad.core.complex_support import TAKING_COMPLEX, has_complex
from lazygrad.core.gradients.history import call
from lazygrad.core.layout import strides
from lazygrad.engine.record.general_op import Example, Generalizer, Traced, generalizers
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Size, Spec
from lazygrad.engine.record.traced_op import Role, TracedOp
from lazygrad.engine.recorder import record
from lazygrad.graph import dtypes, float8
from lazygrad.graph.graph import Graph
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, constant, placeholder
from lazygrad.runtime.backends import default_device_name

MAX_TRACED_OPS = 2048  # of one composite

_serials = count()
_spec_of = attrgetter("spec")


class ChangingFloat(float):
    """A number that is expected to differ between steps, so that no kernel should have it as a constant."""


class ChangingInt(int):
    """An integer that is expected to differ between steps."""


class StandIn:
    """Base class of a tracer's symbolic numbers. An operation takes the `operand`, which is a kernel argument."""

    operand: ChangingFloat | ChangingInt

    def use(self) -> Any:
        """The plain number, for a static argument. The trace is then valid for that value only."""
        raise NotImplementedError


_NUMBERS: dict[Any, dtypes.DType] = {
    bool: dtypes.bool,
    int: dtypes.int64,
    float: dtypes.float64,
    ChangingInt: dtypes.int64,
    ChangingFloat: dtypes.float64,
}


class StateUpdate(NamedTuple):
    """A formula's result that is the next state of an operand. It keeps the old one if its work runs out of memory."""

    new: Value
    old: Value


class Composite:
    """An operation on tensors, defined by a formula. It keeps a `TracedOp` for each set of operand types.

    Positional arguments are operands: tensors, Python numbers or None. Keyword arguments are static.

    The formula sees a tensor as a `Value`, and a number as a weak `Value`, so a new number needs no new trace.
    Static arguments must be hashable, and should not be floats. The keyword `device` takes a device's name, for
    a call that has no tensor; the formula does not see it. The formula returns a `Value` or a tuple of them.
    It must depend on nothing but its arguments, and may get symbols for integers (`engine/record/general_op.py`).
    Called with `Value`s, from another formula, a composite is just its formula.
    """

    role = Role.OTHER
    only_moves = False  # so it takes elements of any dtype. Otherwise complex ones need a place in `TAKING_COMPLEX`.
    everyone: WeakSet[Composite] = WeakSet()  # all composites, for `forget_traced_ops`
    # From the operands: saved tensors of at least this rank skip the version check.
    writable_rank: Callable[[Sequence[Value]], float] = staticmethod(lambda operands: math.inf)
    # Records the call, once its `TracedOp` is found. A subclass may do otherwise, as `View` does.
    finish: Any = staticmethod(call)

    def __init__(self, formula: Callable[..., Any], name: str | None = None) -> None:
        self.formula = formula
        self.name = name or formula.__name__.strip("_")
        self.traced_ops: BoundedCache[tuple[Any, ...], TracedOp] = BoundedCache(MAX_TRACED_OPS)
        self._serial = next(_serials)  # stands for it in the keys of generalizers, which must not keep it alive
        self.everyone.add(self)

    def __call__(self, *operands: Any, **static: Any) -> Any:
        kinds: list[Any] = []  # for each operand, a tensor's `Spec`, a number's type, or None
        tensors: list[Any] = []
        numbers: tuple[Any, ...] = ()
        for x in operands:
            if isinstance(x, TensorBase):
                tensors.append(x)
                kinds.append(x._spec)
            elif x is None:
                kinds.append(None)
            elif (kind := type(x)) in _NUMBERS and (kind is not int or -(1 << 63) <= x < 1 << 63):
                numbers += (x,)
                kinds.append(kind)
            elif any(isinstance(y, Value) for y in operands):
                return self.formula(*(y if y is None else constant(y) for y in operands), **static)
            elif kind is complex:
                numbers += (x.real, x.imag)
                kinds.append(kind)
            else:
                return self(*map(self._plain, operands), **static)
        if static:
            for name in static:
                x = static[name]
                kinds += name, x, type(x)
        key = tuple(kinds)
        traced_op = self.traced_ops.get(key)
        if traced_op is None:
            if any(type(x._spec) is not Spec for x in tensors):
                raise NotImplementedError("a Tensor cannot have its own attribute _spec: lazygrad uses that name")
            if len({x._spec.device for x in tensors}) > 1:
                return self(*self._on_one_device(operands), **static)
            if any(map(_has_tensor, static.values())):
                return self(*operands, **{name: self._read(name, x) for name, x in static.items()})
            traced_op = self.traced_ops.put(key, self._trace(kinds[: len(operands)], static))
        return self.finish(traced_op, tensors, numbers)

    def on_values(self, *values: Lazy, site: Site | None = None) -> Lazy:
        """The one result of a call on bare values, with no history. No transform may be running."""
        return record(self.traced_for(*map(_spec_of, values)), values, (), site)[0]

    def traced_for(self, *specs: Spec) -> TracedOp:
        """The traced operation of a call that has only tensors, on one device."""
        return self.traced_ops.get(specs) or self.traced_ops.put(specs, self._trace(specs, {}))

    def known_for(self, kinds: list[Any], static: dict[str, Any]) -> TracedOp | None:
        """The traced operation of an earlier call with such operands, as `__call__` lists them."""
        for name, x in static.items():
            kinds += name, x, type(x)
        return self.traced_ops.get(tuple(kinds))

    def _plain(self, x: Any) -> Any:
        if isinstance(x, StandIn):
            return x.operand
        if x is None or isinstance(x, TensorBase | bool | ChangingFloat | ChangingInt):
            return x
        if isinstance(x, abstract.Integral):
            if not -(1 << 63) <= int(x) < 1 << 63:
                raise OverflowError(f"{self.name}: {x} does not fit in 64 bits")
            return int(x)
        if isinstance(x, abstract.Real | np.bool_):
            return bool(x) if isinstance(x, np.bool_) else float(x)
        if isinstance(x, abstract.Complex):
            return complex(x)
        raise TypeError(f"{self.name}: an operand must be a tensor or a number, not {type(x).__name__}")

    def _read(self, name: str, static: Any) -> Any:
        """A static argument with its tensors read as numbers. As in PyTorch, one may stand for a size or an axis."""
        if isinstance(static, TensorBase):
            if static.shape.numel() != 1:
                raise TypeError(f"{self.name}: {name} takes numbers, not a tensor of shape {tuple(static.shape)}")
            return static.item()  # type: ignore[attr-defined]
        return tuple(self._read(name, x) for x in static) if _has_tensor(static) else static

    def _on_one_device(self, operands: Sequence[Any]) -> list[Any]:
        """The operands on their common device. As in PyTorch, only zero-dimensional CPU tensors are moved."""
        tensors = [x for x in operands if isinstance(x, TensorBase)]
        devices = list(dict.fromkeys(x._spec.device for x in tensors if x.ndim or x._spec.device != "cpu"))
        if len(devices) > 1:
            raise RuntimeError(f"{self.name}: Expected all tensors to be on the same device, but found {devices}")
        return [x.to(devices[0]) if hasattr(x, "_spec") else x for x in operands]

    def _trace(self, kinds: Sequence[Any], static: dict[str, Any]) -> TracedOp:
        specs = [kind for kind in kinds if type(kind) is Spec]
        device = static.pop("device", None) or (specs[0].device if specs else default_device_name())
        traced_op, facts = self._for_sizes(kinds, {name: _without_stand_ins(x) for name, x in static.items()}, device)
        traced_op.state_updates, traced_op.writable_rank = facts.state_updates, facts.writable_rank
        traced_op.role = self.role
        if str(self.formula.__module__).startswith("lazygrad."):  # so a public function calls it
            traced_op.depth += 1
        strides.attach_layout(traced_op, kinds, static)
        return traced_op

    def _for_sizes(self, kinds: Sequence[Any], static: dict[str, Any], device: str) -> tuple[TracedOp, _Facts]:
        """An instance of a general operation, if one holds for these sizes, and otherwise a trace of the formula."""
        sizes: list[int] = []
        key = (self._serial, device, *static, *[_without_sizes(x, sizes) for x in (*kinds, *static.values())])
        generalizer = generalizers.get(key) or generalizers.put(key, Generalizer())
        run = partial(self._run, kinds, static)
        for general in generalizer.general_ops:
            if (traced_op := general.instance(sizes, lambda: run(sizes).graph)) is not None:
                return traced_op, general.facts
        graph, facts = run(sizes)
        traced_op = TracedOp(self.name, graph, device, facts.changing, facts.single)
        generalizer.learn(Example(sizes, traced_op, facts), run)
        return traced_op, facts

    def _run(self, kinds: Sequence[Any], static: dict[str, Any], sizes: Sequence[Any]) -> Traced:
        """Run the formula, with these sizes in place of those in the kinds and the static arguments."""
        remaining = iter(sizes)
        operands = [_operand(kind, remaining) for kind in kinds]
        if not (self.only_moves or self.name in TAKING_COMPLEX) and has_complex([*operands, *static.values()]):
            raise NotImplementedError(f"{self.name} does not support complex numbers")
        try:
            results = self.formula(*operands, **{name: _with_sizes(x, remaining) for name, x in static.items()})
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            error.args = (f"{self.name}: {error}",)
            raise
        single = isinstance(results, Value | StateUpdate)
        results = [results] if single else results
        outputs = tuple(x.to(x.dtype) for x in (y.new if isinstance(y, StateUpdate) else y for y in results))
        float8.check_call(self.name, [*operands, *static.values()], outputs)
        present = [(x, kind) for x, kind in zip(operands, kinds, strict=True) if x is not None]
        given = [(part, kind) for x, kind in present for part in x.inputs or [x]]  # a complex number is two
        inputs = sorted((x for x, _ in given), key=lambda x: x.weak)
        changing = [kind in (ChangingFloat, ChangingInt) for x, kind in given if x.weak]
        places = {x: place for place, x in enumerate(inputs)}
        state_updates = {n: places[x.old] for n, x in enumerate(results) if isinstance(x, StateUpdate)}
        return Traced(
            Graph(tuple(inputs), outputs), _Facts(changing, single, state_updates, self.writable_rank(inputs))
        )


class _Facts(NamedTuple):
    """What a run of a formula shows besides its graph. The fields are those of `TracedOp`."""

    changing: list[bool]
    single: bool
    state_updates: dict[int, int]
    writable_rank: float


def _without_sizes(x: Any, sizes: list[int]) -> Any:
    """An operand's kind or a static argument, less its integers, which are added to `sizes`."""
    kind = type(x)
    if kind is Spec:
        sizes += x.shape
        return len(x.shape), x.dtype
    if kind is int:
        sizes.append(x)
        return int
    return (kind, *[_without_sizes(y, sizes) for y in x]) if kind is tuple or kind is Size else (kind, x)


def _with_sizes(static: Any, sizes: Iterator[Any]) -> Any:
    """A static argument with the next sizes in place of its integers."""
    kind = type(static)
    if kind is tuple or kind is Size:
        return kind([_with_sizes(x, sizes) for x in static])
    return next(sizes) if kind is int else static


def _has_tensor(static: Any) -> bool:
    return any(map(_has_tensor, static)) if isinstance(static, tuple) else isinstance(static, TensorBase)


def _without_stand_ins(static: Any) -> Any:
    if type(static) is tuple:
        return tuple(map(_without_stand_ins, static))
    return static.use() if isinstance(static, StandIn) else static


def _operand(kind: Any, sizes: Iterator[Any]) -> Value | None:
    if isinstance(kind, Spec):
        return placeholder([*islice(sizes, len(kind.shape))], kind.dtype)
    if kind is complex:
        parts = [Value(Op.INPUT, (), (), (), dtypes.float64, weak=True) for _ in range(2)]
        return Value(Op.COMPLEX, parts, (), (), dtypes.complex128, weak=True)
    return None if kind is None else Value(Op.INPUT, (), (), (), _NUMBERS[kind], weak=True)


def composite(formula: Callable[..., Any]) -> Composite:
    """Make an operation of a formula. Its name, less its underscores, shows in errors and in kernels."""
    return Composite(formula)


def allowing_writes(operation: Composite) -> Composite:
    """Turn off the version check of an operation whose gradient reads a tensor that PyTorch's does not.

    That is safe for any operation, since a write makes a new value. The others raise only because PyTorch does.
    """
    operation.writable_rank = lambda operands: 0
    return operation


def allowing_writes_to_batches(operation: Composite) -> Composite:
    """As `allowing_writes`, for operands of more than two dimensions, which PyTorch may copy to fold their batch."""
    operation.writable_rank = _rank_of_copied_batches
    return operation


def _rank_of_copied_batches(operands: Sequence[Value]) -> float:
    """The rank from which the version check is skipped. PyTorch never copies 3-D batches of equal length."""
    return math.inf if all(x.ndim == 3 and x.shape[0] == operands[0].shape[0] for x in operands) else 3


def forget_traced_ops() -> None:
    """Drop every traced operation, after a change in a global that formulas read, such as the default dtype."""
    generalizers.clear()
    for operation in Composite.everyone:
        operation.traced_ops.clear()
