"""The state of mixed precision, and the casts that operations ask of it."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

from lazygrad.core import kept_casts
from lazygrad.core.base import Storage, TensorBase, mode, wrap
from lazygrad.core.composite import Composite
from lazygrad.core.gradients.history import UNWATCHED, call, read_listeners
from lazygrad.core.gradients.packing import hooked
from lazygrad.core.tracer import is_tracing
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value

P = ParamSpec("P")
R = TypeVar("R")
Place = Literal["cpu", "gpu"] | None  # where a cast applies, if PyTorch's lists for the two differ


_STALE = (
    "autocast: a parameter has changed inside the block, and as in PyTorch the block goes on using its old values. "
    "Step the optimizer outside the block, or pass cache_enabled=False."
)


class _State(threading.local):
    def __init__(self) -> None:
        self.dtypes: dict[str, DType] = {}  # for each type of device on which autocast is enabled
        self.chosen: dict[str, DType] = {}  # by the innermost block for each type, even one that disables it
        self.caches = True  # whether a parameter keeps the value of its first cast until the outermost block ends
        self.first_values: dict[int, tuple[Any, Lazy]] = {}  # by identity: the parameter, and that value
        self.block = kept_casts.Block()
        self.last_input: weakref.ref[Lazy] | None = None  # the newest cast of a layer's input


state = _State()


def _as_first_cast(x: Any) -> Any:
    """A parameter as it was at its first cast. PyTorch reuses that cast, so a later write goes unseen."""
    if mode.inference or not state.caches or x._history_base is not None or x._cut_from or mode.levels:
        return x
    value = x._value()
    first = state.first_values.setdefault(id(x), (x, value))[1]
    if first is value:
        return x
    warnings.warn(_STALE, stacklevel=2)
    return wrap(first, x._edge())


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Disables autocast, as a context manager or a decorator."""
    before, state.dtypes = state.dtypes, {}
    try:
        yield
    finally:
        state.dtypes = before


def end_block() -> None:
    """Drop the casts that were kept for the outermost autocast block, which has ended."""
    state.first_values.clear()
    state.block.end()
    state.block = kept_casts.Block()


def _cast_all(operands: tuple[Any, ...], to: DType | None, on: Place) -> tuple[Any, ...]:
    halves, results = state.dtypes, []
    for x in operands[::-1]:  # PyTorch's order, which decides that of the leaves' hooks
        if (spec := getattr(x, "_spec", None)) is not None and spec.dtype.is_floating_point:
            half, dtype = halves.get(spec.device_type), spec.dtype
            is_other = half is not None and dtype is not (to or half) and dtype is not dtypes.float64
            if is_other and (on is None or (on == "cpu") == (spec.device == "cpu")):
                x = _cast(x, to or half)  # type: ignore[arg-type]
        results.append(x)
    return tuple(results[::-1])


def _cast(x: Any, dtype: DType) -> Any:
    if x._wants_gradient and x._result_of is None and x._spec.dtype is dtypes.float32:
        x = _as_first_cast(x)
    is_parameter = x._storage.is_state or (x._wants_gradient and x._result_of is None and not x._cut_from)
    if is_parameter and dtype is not dtypes.float32:
        if not mode.grad and state.caches:
            return kept_casts.kept_cast(x, dtype, state.block)
        if mode.grad and kept_casts.copies and type(x._storage) is Storage:
            kept_casts.forget(x._storage.value)
    return kept_casts.cast(x, dtype=dtype)


def narrowed(*operands: Any, on: Place = None) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in half precision."""
    return _cast_all(operands, None, on) if state.dtypes else operands


class _CastingParameters(Composite):
    """An operation whose formula casts all operands to the dtype of the first."""

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Any:
        result = call(traced_op, tensors, numbers)
        if result._result_of is not None:
            saved = result._result_of[0].saved
            for place in saved:
                if 0 < place < len(tensors):  # PyTorch saves the cast, which no write to the parameter reaches
                    saved[place] = (saved[place][0], UNWATCHED, 0)
        return result


def narrowing_layer(operation: Composite) -> Callable[..., Any]:
    """`operation(input, weight, bias)` on `narrowed` operands.

    In training, the casts of the parameters are part of the one call. They are a third of a transformer's calls.
    """

    def formula(x: Value, weight: Value, bias: Value | None, **static: Any) -> Any:
        return operation.formula(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), **static)

    casting = _CastingParameters(formula, operation.name)
    casting.writable_rank = operation.writable_rank

    def layer(input: Any, weight: Any, bias: Any, **static: Any) -> Any:
        if not state.dtypes:
            return operation(input, weight, bias, **static) if static else operation(input, weight, bias)
        if mode.levels or hooked or read_listeners or not (_is_plain(weight) and (bias is None or _is_plain(bias))):
            return operation(*_cast_all((input, weight, bias), None, None), **static)
        half: Any = state.dtypes.get(weight._spec.device_type)
        if isinstance(input, TensorBase) and input._spec.dtype is not half:
            if input._wants_gradient and input._result_of is None:  # its hooks come first, so its cast comes last
                return operation(*_cast_all((input, weight, bias), None, None), **static)
            input = _cast_input(input)
        if isinstance(input, TensorBase) and input._spec.dtype is half:
            if mode.grad:
                for x in (weight, weight if bias is None else bias) if kept_casts.copies else ():
                    kept_casts.forget(x._storage.value)
                return casting(input, weight, bias, **static)
            if kept := _settled_casts(weight, bias, half):
                return operation(input, *kept, **static)
        return operation(input, *_cast_all((weight, bias), None, None), **static)

    return layer


def _cast_input(x: Any) -> Any:
    """A layer's narrowed input. Layers that read one tensor in turn get one value, so a later plan knows it as one."""
    (cast,) = _cast_all((x,), None, None)
    if cast is x or not mode.grad or mode.levels or is_tracing() or not (value := cast._storage.value).is_call:
        return cast
    last = None if state.last_input is None else state.last_input()
    if last is not None and last.action is value.action and last.inputs == value.inputs != ():
        cast._storage.value = last
    else:
        state.last_input = weakref.ref(value)
    return cast


def _settled_casts(weight: Any, bias: Any, half: DType) -> tuple[Any, Any] | None:
    if not state.caches or is_tracing() or (kept := kept_casts.settled_cast(weight, half)) is None:
        return None
    if bias is None:
        return kept, None
    return None if (kept_bias := kept_casts.settled_cast(bias, half)) is None else (kept, kept_bias)


def _is_plain(x: Any) -> bool:
    """Whether it is a float32 leaf with storage of its own, and has not changed in this block. It notes its use."""
    if not isinstance(x, TensorBase) or x._entries is not None or x._spec.dtype is not dtypes.float32:
        return False
    storage = x._storage
    if x._result_of is not None or x._chain or type(storage) is not Storage or storage.shared is not None:
        return False
    if mode.inference or not (x._wants_gradient and state.caches and x._spec.device_type in state.dtypes):
        return True
    return state.first_values.setdefault(id(x), (x, storage.value))[1] is storage.value


def widened(*operands: Any, on: Place = None) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in float32."""
    return _cast_all(operands, dtypes.float32, on) if state.dtypes else operands


def promoted(*operands: Any, on_cpu: bool = False) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in the widest of their dtypes. On a CPU, only if `on_cpu`."""
    if not state.dtypes:
        return operands
    specs = [x._spec for x in operands if hasattr(x, "_spec") and (on_cpu or x._spec.device != "cpu")]
    mixed = len({spec.dtype for spec in specs if spec.dtype.is_floating_point}) > 1
    return widened(*operands) if mixed else operands


def promoting(function: Callable[P, R], on_cpu: bool = False) -> Callable[P, R]:
    """The function with `promoted` operands, for one whose in-place form autocast leaves alone."""

    @functools.wraps(function)
    def promote(*args: Any, **kwargs: Any) -> R:
        if state.dtypes and kwargs.get("out") is None:
            cast = promoted(*args, *kwargs.values(), on_cpu=on_cpu)
            args, kwargs = cast[: len(args)], dict(zip(kwargs, cast[len(args) :], strict=True))
        return function(*args, **kwargs)

    return promote
