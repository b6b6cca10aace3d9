"""Attention whose scores and mask the program defines, one element at a time.

`vmap` turns those functions into elementwise work on all scores. A mask goes into the attention kernel. With a
`score_mod`, or auxiliary results, the scores are stored. Masked blocks are computed like any others.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lazygrad.autograd.transforms.mapping import vmap
from lazygrad.graph import dtypes
from lazygrad.nn.functional import pad, scaled_dot_product_attention
from lazygrad.ops.creation import arange
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "AuxOutput", "AuxRequest", "BlockMask", "and_masks", "create_block_mask", "create_mask", "flex_attention",
    "noop_mask", "or_masks",
]  # fmt: skip

_DEFAULT_SPARSE_BLOCK_SIZE = 128
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of the batch, the head, the query and the key


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    lse: Tensor | None = None
    max_scores: Tensor | None = None


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    return batch.new_ones((), dtype=dtypes.bool)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    def mask(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return functools.reduce(operator.and_, (f(b, h, q, kv) for f in mask_mods), noop_mask(b, h, q, kv))

    return mask


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    def mask(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return functools.reduce(operator.or_, (f(b, h, q, kv) for f in mask_mods), ~noop_mask(b, h, q, kv))

    return mask


def _everywhere(function: Callable[..., Tensor], shape: Sequence[int], device: Any, *scores: Tensor) -> Tensor:
    """A function of one element's score, if any, and its four coordinates, for all elements."""
    for at in reversed(range(4)):
        function = vmap(function, (0,) * len(scores) + tuple(0 if other == at else None for other in range(4)))
    return function(*scores, *(arange(extent, device=device) for extent in shape))


def create_mask(mod_fn: Any, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None) -> Tensor:
    """The booleans that a `mask_mod` gives, or that show where a `score_mod` does not give minus infinity."""
    shape = (B or 1, H or 1, Q_LEN, KV_LEN)
    if sum(x.default is x.empty for x in inspect.signature(mod_fn).parameters.values()) != 5:
        return _everywhere(mod_fn, shape, device)
    zeros = arange(1.0, device=device).expand(shape)
    return ~_everywhere(mod_fn, shape, device, zeros).isneginf()


@dataclass
class BlockMask:
    """A `mask_mod`, with the lengths that it was made for. As in PyTorch's eager mode, that function alone decides."""

    mask_mod: MaskMod
    shape: tuple[int, int, int, int]
    BLOCK_SIZE: tuple[int, int]
    _device: Any = None

    @property
    def seq_lengths(self) -> tuple[int, int]:
        return self.shape[2:]

    def numel(self) -> int:
        return math.prod(self.shape)

    def to(self, device: Any) -> BlockMask:
        return replace(self, _device=device)

    def to_dense(self) -> Tensor:
        """For each block, 1 if any of its elements is attended to."""
        (rows, columns), (height, width) = self.seq_lengths, self.BLOCK_SIZE
        mask = pad(_everywhere(self.mask_mod, self.shape, self._device), (0, -columns % width, 0, -rows % height))
        return mask.unflatten(3, (-1, width)).unflatten(2, (-1, height)).any(5).any(3).int()

    def sparsity(self) -> float:
        """The percentage of the scores that lie in blocks with no attended element."""
        return 100 * (1 - int(self.to_dense().sum()) * math.prod(self.BLOCK_SIZE) / self.numel())

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        return replace(self, shape=(*self.shape[:2], new_q_len, new_kv_len))


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = _DEFAULT_SPARSE_BLOCK_SIZE,
    _compile: bool = False,
) -> BlockMask:
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    return BlockMask(mask_mod, (B or 1, H or 1, int(Q_LEN), int(KV_LEN)), block, device)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A query that attends to no key gets zeros. `kernel_options` only tunes PyTorch's kernels."""
    if any(x.ndim != 4 for x in (query, key, value)):
        raise NotImplementedError("flex_attention needs a query, a key and a value of 4 dimensions")
    if query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] != key.shape[1]:
        raise ValueError(f"{query.shape[1]} heads of queries do not fit {key.shape[1]} of keys. See enable_gqa.")
    if return_lse and return_aux is not None:
        raise ValueError("flex_attention takes only one of return_lse and return_aux")
    shape, device, mask = (*query.shape[:3], key.shape[2]), query.device, None
    if block_mask is not None:
        if block_mask.seq_lengths != shape[2:]:
            raise ValueError(f"block_mask was made for the lengths {block_mask.seq_lengths}, not {shape[2:]}")
        mask = _everywhere(block_mask.mask_mod, shape, device)
    wanted = return_aux or AuxRequest(lse=return_lse)
    if score_mod is None and not any(wanted):
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)
        return output if return_aux is None else (output, AuxOutput())
    wide, group = dtypes.widened(query.dtype), query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(group, 1) if group > 1 else x for x in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _everywhere(score_mod, shape, device, scores).to(wide)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    peak = scores.amax(-1, keepdim=True)
    is_blind = peak.isneginf()
    scores = scores.masked_fill(is_blind, 0)
    output = (scores.softmax(-1).to(value.dtype) @ value).masked_fill(is_blind, 0)
    lse = scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf) if wanted.lse else None
    if return_aux is not None:
        return output, AuxOutput(lse, peak[..., 0].detach() if wanted.max_scores else None)
    return (output, lse) if return_lse else output
