"""The `_base` of the results that PyTorch, or lazygrad, makes as a view of a temporary.

Such a result shares memory with no operand, so only `_base` can tell. Its `_base_of` is a rule that makes the temporary
on demand. The common layers set theirs themselves, which spares their calls a wrapper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from lazygrad.core.aliasing.views import no_base
from lazygrad.core.base import Tensor, TensorBase


def as_batch(x: Tensor) -> Tensor:
    return x.unsqueeze(0)


def as_image(x: Tensor) -> Tensor:
    """Sequences as images of one row."""
    return x.unsqueeze(-2)


def unknown_base(name: str) -> Callable[[Tensor], NoReturn]:
    def refuse(x: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"_base is not supported for a result of {name}: whether PyTorch's is a view, and of what, depends on the "
            "steps that it takes. That of a clone() is None."
        )

    return refuse


_IRREGULAR = """
    bilinear cdist combinations cond cov dropout1d dropout3d einsum gradient histogram histogramdd ifft ifft2 ifftn
    ihfft ihfft2 ihfftn index_reduce inner linear_cross_entropy matrix_norm max_pool1d multi_dot nanquantile
    native_batch_norm native_group_norm pca_lowrank put ravel repeat_interleave stft sum_to_size svd svd_lowrank
    tensordot tensorinv tensorsolve unique unique_consecutive gru lstm rnn_relu rnn_tanh
"""
_POOLED_AS_IMAGES = "adaptive_avg_pool1d adaptive_max_pool1d adaptive_max_pool1d_with_indices avg_pool1d"

# By the name of a function or a method.
_RULES: dict[str, Callable[[Any], Any]] = {
    **{name: unknown_base(name) for name in _IRREGULAR.split()},
    **dict.fromkeys([*_POOLED_AS_IMAGES.split(), "max_pool1d_with_indices"], as_image),
    "max_unpool1d": lambda x: x.unsqueeze(-1),
    "instance_norm": lambda x: x.flatten(0, 1).unsqueeze(0),
}
_OF_OPERANDS = frozenset({"unsafe_chunk", "unsafe_split"})  # these share an operand's memory, and have no base


def _dense_tensors(x: Any) -> list[Any]:
    if isinstance(x, list | tuple):
        return [y for item in x for y in _dense_tensors(item)]
    return [x] if isinstance(x, TensorBase) and x._entries is None else []


def with_hidden_bases(name: str, function: Any) -> Any:
    """The public operation of that name, which gives its results their rule if it has one."""
    if (rule := no_base if name in _OF_OPERANDS else _RULES.get(name)) is None:
        return function

    @functools.wraps(function)
    def marking(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        given = [] if rule is no_base else [x._storage for x in _dense_tensors((*args, *kwargs.values()))]
        for y in _dense_tensors(results):
            if y._storage not in given:
                y._base_of = rule
                if y._history_base is not None and rule is not no_base:  # which views of the result will ask
                    y._history_base._base_of = unknown_base(name)
        return results

    return marking
