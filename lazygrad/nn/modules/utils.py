"""What the constructors of layers share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from lazygrad.graph.dtypes import DType
from lazygrad.nn import init
from lazygrad.nn.parameter import Parameter
from lazygrad.ops import creation
from lazygrad.tensors.tensor import Tensor

Sizes: TypeAlias = int | tuple[int, ...] | list[int]


def repeated(size: Any, count: int) -> tuple[Any, ...]:
    """One size for each dimension."""
    return tuple(size) if isinstance(size, Iterable) else (size,) * count


def new_parameter(shape: Iterable[int], device: Any, dtype: DType | None) -> Parameter:
    return Parameter(creation.empty(tuple(shape), device=device, dtype=dtype))


def reset_uniform(fan: int, *tensors: Tensor | None) -> None:
    """PyTorch's default for weights and biases: uniform within 1 / sqrt(fan)."""
    bound = fan**-0.5 if fan else 0.0
    for x in tensors:
        if x is not None:
            init.uniform_(x, -bound, bound)


def reset_affine(weight: Tensor | None, bias: Tensor | None = None) -> None:
    if weight is not None:
        init.ones_(weight)
    if bias is not None:
        init.zeros_(bias)


def _pair(size: Any) -> tuple[Any, ...]:
    """A size for two dimensions. This and the names below are private in PyTorch, but users' layers import them."""
    return repeated(size, 2)


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    return functools.partial(repeated, count=n)


_single, _triple, _quadruple = _ntuple(1), _ntuple(3), _ntuple(4)


def _reverse_repeat_tuple(t: Sequence[Any], n: int) -> tuple[Any, ...]:
    return tuple(x for x in reversed(t) for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    metadata = getattr(state_dict, "_metadata", {})  # by the path of each module, which has no dot at its end
    for path in [path for path in metadata if path and f"{path}.".startswith(prefix)]:
        metadata[path[len(prefix) :]] = metadata.pop(path)
