"""The history of an `autograd.Function`: the context that its methods share, and the node that calls `backward`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.core.aliasing.views import alias, tied_view
from lazygrad.core.aliasing.writes import assign, check_writable
from lazygrad.core.base import Storage, mode, note_history, wrap
from lazygrad.core.composite import composite
from lazygrad.core.conversion import convert
from lazygrad.core.gradients.history import Node, Saved, check_original, was_shared_since
from lazygrad.core.gradients.hooks import showing_nodes
from lazygrad.core.gradients.packing import Packed, active_hooks, hooked
from lazygrad.core.layout.strides import laid_out, preserved_strides
from lazygrad.core.physical import Batched
from lazygrad.core.sharing.saved_values import current_value, original_of
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import build
from lazygrad.graph.value import Value
from lazygrad.ops.creation import zeros
from lazygrad.tensors.tensor import Tensor


class _Saved(NamedTuple):
    value: Lazy
    storage: Storage
    version: int
    source: Any  # a leaf, an edge, or the position of a result of this node, which as an edge would be a cycle
    strides: tuple[int, ...] | None
    chain: ViewChain
    tensor: Tensor | None  # the one that was saved, or for a result an alias. None where it must not be held.

    def replaced(self, value: Lazy, storage: Storage, version: int) -> _Saved:
        """This entry with a checkpoint's replacements. It drops a constant tensor that would hold the old value."""
        lets_go = storage is not self.storage and isinstance(self.source, Tensor) and not self.source._wants_gradient
        source, tensor = None if lets_go else self.source, self.tensor if storage is self.storage else None
        return _Saved(value, storage, version, source, self.strides, self.chain, tensor)


class _PackedSaved(NamedTuple):
    packed: Packed
    source: Any  # as in `_Saved`, or None for a constant
    strides: tuple[int, ...] | None


class FunctionCtx:
    """What `forward` leaves for `backward`. The program may set attributes of its own on it."""

    _node: weakref.ref[Node]

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._for_forward: tuple[Tensor | None, ...] = ()
        self._shown: tuple[Tensor | None, ...] | None = None  # as `saved_tensors`, in place of what `backward` gets
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._saved: list[_Saved | None] | None = []
        self._packed: list[_PackedSaved | None] = []  # in its place, under hooks for saved tensors
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = _checked("save_for_backward", tensors)

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`, which finds them in `saved_tensors`."""
        self._for_forward = _checked("save_for_forward", tensors)

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._shown is not None:
            return self._shown
        if self._saved is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        if self._packed:
            return tuple(x and self._attached(x.packed.value(), x.source, x.strides) for x in self._packed)
        return tuple(None if saved is None else self._restore(saved) for saved in self._saved)

    @contextlib.contextmanager
    def _showing(self, tensors: Iterable[Tensor | None]) -> Iterator[None]:
        self._shown = tuple(tensors)
        try:
            yield
        finally:
            self._shown = None

    def _restore(self, saved: _Saved) -> Tensor:
        value, storage, version, source, strides, chain, tensor = saved
        if storage.version != version:
            raise RuntimeError(
                f"a saved tensor of shape {tuple(value.spec.shape)} has been modified by an inplace operation: "
                f"it is at version {storage.version}, and was at {version}"
            )
        if (node := self._node()) is not None:
            check_original(node, original_of(storage))
        if isinstance(source, Tensor):
            return source
        if tensor is not None:  # as in PyTorch, `backward` may write to its memory
            return self._as_result(alias(tensor), source) if isinstance(source, int) else tensor
        if not isinstance(value, Batched):
            value = Recomputation().value(value)  # outside its `backward`, a checkpointed context has only a RematNode
        if node is not None and was_shared_since(node, storage):
            value = current_value(value, storage, chain)
        return self._attached(value, source, strides)

    def _as_result(self, x: Tensor, position: int) -> Tensor:
        x._result_of, x._wants_gradient = (self._node(), position), True  # type: ignore[assignment]
        return x

    def _attached(self, value: Lazy, source: Any, strides: tuple[int, ...] | None) -> Tensor:
        edge: Any = (self._node(), source) if isinstance(source, int) else source
        return laid_out(wrap(value, edge), strides)


def _checked(name: str, tensors: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    for x in tensors:
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(f"{name} can only save tensors, not {type(x).__name__}")
    return tensors


@composite
def summed_to(g: Value, *, shape: tuple[int, ...]) -> Value:
    build.full(shape, 0, g.dtype).broadcast_to(g.shape)  # refuses a shape that no broadcast explains
    return build.sum_to(g, shape)


_FIELDS = frozenset(["edges", "specs", "serial", "function", "ctx", "operands", *vars(Node)])


class FunctionNode(Node):
    """The history of a `Function`: an edge for each argument and a spec for each result, or None for no tensor."""

    runs_without_gradients = True

    def __init__(self, function: Any, ctx: FunctionCtx, edges: Any, operands: Any, results: Any) -> None:
        super().__init__(edges, _specs(results))
        self.function, self.ctx, ctx._node = function, ctx, weakref.ref(self)
        self.operands: list[Spec | None] = _specs(operands)
        self.hooks = {-1: {0: function}}  # at no result's position: as for a hook, leaves first get their gradients
        showing_nodes[self] = True

    def __getattr__(self, name: str) -> Any:
        """In PyTorch a result's `grad_fn` is the context, so programs reach that one's attributes here."""
        if name.startswith("_") or name in _FIELDS:
            raise AttributeError(name)
        return getattr(self.ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name in _FIELDS else self.ctx, name, value)

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    @property
    def settings(self) -> list[Any]:
        """The attributes of its context, by which a checkpoint compares two runs."""
        return [*vars(self.ctx).values()]

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        given = [self._given(gradient, spec) for gradient, spec in zip(gradients, self.specs, strict=True)]
        pulled, count = as_tuple(self.function.backward(self.ctx, *given)), len(self.edges)
        if len(pulled) < count or any(extra is not None for extra in pulled[count:]):
            raise RuntimeError(f"{self.name()} returned {len(pulled)} gradients for {count} arguments")
        return [self._fitted(position, gradient) for position, gradient in enumerate(pulled[:count])]

    def _given(self, gradient: Tensor | None, spec: Spec | None) -> Tensor | None:
        """The gradient to pass to `backward`. As in PyTorch, a write to it reaches the gradients that share it."""
        if gradient is None and spec is not None and self.ctx._materialize:
            return zeros(spec.shape, dtype=spec.dtype, device=spec.device)
        return gradient

    def _fitted(self, position: int, gradient: Any) -> Tensor | None:
        spec = self.operands[position]
        if gradient is not None and not isinstance(gradient, Tensor):
            raise TypeError(f"{self.name()} returned {type(gradient).__name__}, but a gradient is a tensor or None")
        if gradient is not None and spec is None:
            raise RuntimeError(f"{self.name()} returned a gradient for argument {position}, which is not a tensor")
        if gradient is None or spec is None or self.edges[position] is None:
            return None
        try:
            summed = gradient if gradient.shape == spec.shape else summed_to(gradient, shape=spec.shape)
        except RuntimeError:
            shapes = f"{tuple(gradient.shape)} for argument {position} of shape {tuple(spec.shape)}"
            raise RuntimeError(f"{self.name()} returned an invalid gradient: {shapes}") from None
        return convert(summed, spec.device, spec.dtype)

    def release(self) -> None:
        if self.ctx._saved or self.ctx._packed:
            self.ctx._saved, self.ctx._packed = None, []

    def saved_values(self) -> list[Saved]:
        return [(x.value, x.storage, x.version) for x in self.ctx._saved or () if x is not None]

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        entries = iter(saved)
        if self.ctx._saved:
            self.ctx._saved = [x and x.replaced(*next(entries)) for x in self.ctx._saved]

    def record(self, arguments: Sequence[Any], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """What `forward` returned, as the results of this node."""
        ctx = self.ctx
        for x in ctx._dirty:
            check_writable(x)
            if not among(x, outputs):
                raise RuntimeError(f"{self.function.__name__}: a tensor that is marked dirty must also be returned")
        results = tuple(self.adopt(position, x, arguments) for position, x in enumerate(outputs))
        ctx._saved = [None if x is None else self.keep(x) for x in ctx._to_save]
        if hooked and (hooks := active_hooks()) is not None:
            ctx._packed = [
                kept and _PackedSaved(Packed(hooks, x), kept.source if x._wants_gradient else None, kept.strides)
                for x, kept in zip(cast(Any, ctx._to_save), ctx._saved, strict=True)
            ]
            ctx._saved = []
        ctx._to_save = ()
        if mode.observer is not None:
            mode.observer.recorded(self, results)
        return results

    def adopt(self, position: int, result: Any, arguments: Sequence[Any]) -> Any:
        """What `forward` returned at a position, as a result of this node."""
        if not isinstance(result, Tensor):
            return result
        constant = not result.dtype.is_inexact or among(result, self.ctx._constant)
        edge = None if constant else (self, position)
        if among(result, self.ctx._dirty):
            return assign(result, wrap(result._value(), edge))
        sources = [x for x in arguments if result._storage is getattr(x, "_storage", None)]
        is_detached = not among(result, sources) and any(result._chain is x._chain for x in sources)
        if sources and edge is not None and not is_detached:
            return tied_view(result, edge)
        if sources or (result._wants_gradient and result._result_of is None):  # which must stay what they are
            result = alias(result)
        result._result_of, result._wants_gradient, result._history_base = edge, not constant, None
        note_history(result)
        return result

    def keep(self, x: Tensor) -> _Saved:
        edge = x._edge()
        source = x if edge is None else edge[1] if isinstance(edge, tuple) and edge[0] is self else edge
        value = x._value()
        tensor = None if mode.levels or type(value) is not Lazy else alias(x) if isinstance(source, int) else x
        return _Saved(value, x._storage, x._storage.version, source, preserved_strides(x), x._chain, tensor)


def _specs(items: Sequence[Any]) -> list[Any]:
    return [x._spec if isinstance(x, Tensor) else None for x in items]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def among(x: Tensor, tensors: Sequence[Any]) -> bool:
    return any(x is other for other in tensors)
