"""Operations that make a tensor: from data, from a fill value, or from positions."""

from lazygrad.ops.creation import filled, host, legacy
from lazygrad.ops.creation.filled import (
    empty,
    empty_like,
    empty_permuted,
    empty_strided,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from lazygrad.ops.creation.host import as_tensor, asarray, from_numpy, frombuffer, scalar_tensor, tensor
from lazygrad.ops.creation.legacy import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from lazygrad.ops.creation.ranges import arange, eye, linspace, logspace
from lazygrad.ops.creation.windows import bartlett_window, blackman_window, hamming_window, hann_window

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
    "arange",
    "as_tensor",
    "asarray",
    "bartlett_window",
    "blackman_window",
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "eye",
    "from_numpy",
    "frombuffer",
    "full",
    "full_like",
    "hamming_window",
    "hann_window",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "scalar_tensor",
    "tensor",
    "zeros",
    "zeros_like",
]


class CreationMethods:
    __array_wrap__ = host.array_wrap
    new = legacy.new
    new_tensor = host.new_tensor
    new_empty = filled.new_empty
    new_empty_strided = filled.new_empty_strided
    new_full = filled.new_full
    new_ones = filled.new_ones
    new_zeros = filled.new_zeros
