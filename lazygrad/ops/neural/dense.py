"""The linear layer, and the lookups that stand for one applied to one-hot rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core import autocast, deferred_checks
from lazygrad.core.aliasing.views import alias, as_rows
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Tensor, TensorBase, mode, wrap
from lazygrad.core.composite import Composite, allowing_writes_to_batches, composite
from lazygrad.core.gradients.history import Node
from lazygrad.core.layout.strides import is_contiguous
from lazygrad.core.sharing.host import gathered
from lazygrad.core.tracer import current_tracer
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.neural.common import check_same_dtype, sum_over, take

__all__ = ["bilinear", "embedding", "linear", "one_hot"]


def affine(x: Value, weight: Value, bias: Value | None, tf32: heavy.Tf32 = False) -> Value:
    check_same_dtype(input=x, weight=weight, bias=bias)
    if x.dtype is dtypes.bool:
        raise NotImplementedError("boolean operands are not supported")
    if x.ndim == 0 or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(f"an input of shape {x.shape} and a weight of shape {weight.shape} cannot be multiplied")
    rows, features = range(x.ndim - 1), ["out"] * (weight.ndim - 1)
    y = heavy.contract(x, [*rows, "in"], weight, [*features, "in"], [*rows, *features], tf32)
    return (y if bias is None else y + bias.wide().broadcast_to(y.shape)).to(x.dtype)


_linear = autocast.narrowing_layer(allowing_writes_to_batches(Composite(affine, "linear")))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = _linear(input, weight, bias)
    if bias is not None and len(y._spec.shape) != 2 and (is_contiguous(input) or input.ndim == 1):
        y._base_of = as_rows  # PyTorch computes a matrix, and returns a view of it
    return y


@composite
def _bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    check_same_dtype(input1=a, input2=b, weight=weight, bias=bias)
    if weight.ndim != 3 or a.shape[:-1] != b.shape[:-1] or a.shape[-1:] + b.shape[-1:] != weight.shape[1:]:
        raise RuntimeError(f"inputs of shapes {a.shape} and {b.shape} do not fit a weight of shape {weight.shape}")
    rows = range(a.ndim - 1)
    by_first = heavy.contract(a, [*rows, "a"], weight, ["out", "a", "b"], [*rows, "out", "b"])
    y = build.reduce(by_first * build.unsqueeze(b.wide(), b.ndim - 1), Op.ADD, [b.ndim])
    return (y if bias is None else y + bias.wide().broadcast_to(y.shape)).to(a.dtype)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = (input1, input2, weight, bias)
    mixed = len({x.dtype for x in operands if x is not None}) > 1  # autocast takes the widest
    return _bilinear(*(autocast.widened(*operands) if mixed else operands))


def _check_lookup(index: Value, table: Value) -> None:
    if index.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"the indices must be int64 or int32, not {index.dtype.name}")
    if table.ndim != 2:
        raise RuntimeError(f"the weight must be 2-D, but has shape {table.shape}")


def _uses(index: Value, table: Value) -> Value:
    """How often each row is looked up."""
    none = build.full(table.shape[:1], 0, dtypes.int32)
    return build.scatter(none, [index], build.full((), 1, dtypes.int32), Op.ADD)


@composite
def _embedding(index: Value, table: Value, padding: Value | None, *, by_frequency: bool) -> Value:
    _check_lookup(index, table)
    rows = take(table, 0, index)
    if by_frequency:
        uses = build.unsqueeze(take(_uses(index, table), 0, index), index.ndim)
        rows = build.with_gradient(rows, lambda g, y, rows, uses: [g.wide() / uses], rows, uses, tangent="formula")
    if padding is not None:
        frozen = build.unsqueeze(index.eq(padding), index.ndim)
        rows = build.with_gradient(
            rows, lambda g, y, rows, frozen: [where(frozen, 0, g)], rows, frozen, tangent="formula"
        )
    return rows


@composite
def _embedding_renorm(index: Value, table: Value, limit: Value, order: Value) -> Value:
    _check_lookup(index, table)
    norm = m.power(sum_over(m.power(abs(table.wide()), order), [1]), 1 / order)
    shrinks = (build.unsqueeze(_uses(index, table), 1) > 0) & (norm > limit)
    return where(shrinks, (table.wide() * (limit / (norm + 1e-7))).to(table.dtype), table)


class _SparseLookup(Node):
    """The history of a lookup whose gradient is a sparse tensor, with an entry for each row that was read."""

    def __init__(self, table: Tensor, index: Tensor, padding: int | None, rows: Tensor) -> None:
        super().__init__([table._edge()], [rows._spec])
        self.index, self.padding, self.shape = index, padding, table.shape

    def name(self) -> str:
        return "embedding_grad"

    def pull(self, gradients: Sequence[Any]) -> Sequence[Tensor | None]:
        index = self.index.flatten().long()
        rows = gradients[0].reshape(len(index), self.shape[1])
        if self.padding is not None:
            kept = (index != self.padding).nonzero()[:, 0]
            index, rows = index[kept], rows[kept]
        return [TensorBase.sparse_type.of(index[None], deferred_checks.inheriting(rows, index), self.shape)]


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: the weight must be a matrix, but has shape {tuple(weight.shape)}")
    count = weight.shape[0]
    if padding_idx is not None:
        if not -count <= padding_idx < count:
            raise AssertionError(f"embedding: padding_idx {padding_idx} is not among the {count} rows")
        padding_idx %= count
    doubt = deferred_checks.check_range(input, 0, count, "embedding: index out of range")
    if max_norm is not None:
        if not 0 < norm_type < float("inf"):
            raise NotImplementedError(f"embedding: norm_type={norm_type} is not supported")
        table = alias(weight)
        assign(table, deferred_checks.depend(_embedding_renorm(input, table, max_norm, norm_type), doubt))
    if sparse and mode.grad and weight.requires_grad:
        if scale_grad_by_freq or mode.levels or mode.scope is not None or not weight.is_leaf:
            raise NotImplementedError(
                "embedding: sparse=True needs a weight that is a leaf, no scale_grad_by_freq, and no running transform"
            )
        current_tracer().give_up("it has a sparse gradient")
        index = deferred_checks.depend(input.clone(), doubt)
        rows = embedding(index, alias(weight))
        return wrap(rows._value(), (_SparseLookup(weight, index, padding_idx, rows), 0))
    if weight._storage.shared is not None and input.dtype in (dtypes.int32, dtypes.int64):
        batch = gathered(weight, [deferred_checks.depend(input, doubt)])  # a table that NumPy holds is not copied whole
        if batch is not None:
            return batch
    rows = _embedding(input, weight, padding_idx, by_frequency=scale_grad_by_freq)
    return deferred_checks.depend(rows, doubt)


@composite
def _largest(x: Value) -> Value:
    return build.reduce(x, Op.MAX, range(x.ndim))


@composite
def _one_hot(x: Value, *, classes: int) -> Value:
    return build.unsqueeze(x, x.ndim).eq(build.iota(classes)).to(dtypes.int64)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot: the classes must be int64, not {tensor.dtype.name}")
    if num_classes == -1 and 0 not in tensor.shape:
        num_classes = int(deferred_checks.read(_largest(tensor))) + 1
    if num_classes < 1:
        raise RuntimeError("one_hot: the number of classes must be positive, and an empty tensor does not tell it")
    message = "one_hot: a class is negative or not below num_classes"
    doubt = deferred_checks.check_range(tensor, 0, num_classes, message, RuntimeError)
    return deferred_checks.depend(_one_hot(tensor, classes=num_classes), doubt)
