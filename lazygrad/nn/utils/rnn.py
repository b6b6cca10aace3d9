"""Batches of sequences of different lengths: padded to one length, or packed without their padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lazygrad.nn import functional as F
from lazygrad.ops import creation, shapes
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpack_sequence",
    "unpad_sequence",
]  # fmt: skip


class _PackedFields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_PackedFields):
    """A batch without padding: `data` has the first step of every sequence, longest first, then the second steps."""

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        return PackedSequence(data, self.batch_sizes, *(x if x is None else x.to(data.device) for x in self[2:]))


def _rows(packed: PackedSequence) -> np.ndarray:
    """For each step and sequence, in their original order, the row of `data`, or -1 past the sequence's end."""
    sizes = packed.batch_sizes.numpy()
    filled = np.arange(sizes[0]) < sizes[:, None]
    rows = np.where(filled, filled.cumsum().reshape(filled.shape) - 1, -1)
    return rows if packed.unsorted_indices is None else rows[:, packed.unsorted_indices.tolist()]


def filled_places(packed: PackedSequence) -> Tensor:
    return creation.tensor(_rows(packed) >= 0, device=packed.data.device)


def packed_like(packed: PackedSequence, padded: Tensor) -> PackedSequence:
    """A padded batch, with time as its first axis, packed by the lengths and the order of another."""
    rows = _rows(packed).ravel()
    places = creation.tensor(rows.argsort()[np.count_nonzero(rows < 0) :], device=padded.device)
    return packed._replace(data=padded.flatten(0, 1).index_select(0, places))


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    padded = input.transpose(0, 1) if batch_first else input
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else [int(n) for n in lengths], np.int64)
    if counts.shape != padded.shape[1:2] or not counts.size or counts.min() < 1 or counts.max() > padded.shape[0]:
        raise RuntimeError(f"a batch of shape {tuple(input.shape)} cannot hold sequences of lengths {counts.tolist()}")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError("lengths must be in decreasing order, unless enforce_sorted is False")
    sizes = creation.tensor((counts > np.arange(counts.max())[:, None]).sum(1), device="cpu")
    order = (-counts).argsort(kind="stable")
    indices = [] if enforce_sorted else [creation.tensor(x, device=input.device) for x in (order, order.argsort())]
    return packed_like(PackedSequence(padded, sizes, *indices), padded)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch, and the length of each sequence."""
    data, rows = sequence.data, _rows(sequence)
    if total_length is not None:
        if total_length < len(rows):
            raise ValueError(f"total_length is {total_length}, but the longest sequence has {len(rows)} steps")
        rows = np.pad(rows, ((0, total_length - len(rows)), (0, 0)), constant_values=-1)
    places = creation.tensor(rows.ravel() + 1, device=data.device)
    padded = _padded(data, 1, 0, padding_value).index_select(0, places).unflatten(0, rows.shape)
    return padded.transpose(0, 1) if batch_first else padded, creation.tensor((rows >= 0).sum(0), device="cpu")


def _padded(x: Tensor, before: int, after: int, value: float) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (before, after), value=value)


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', not '{padding_side}'")
    longest = max(map(len, sequences), default=0)
    gaps = [(longest - len(x), 0) if padding_side == "left" else (0, longest - len(x)) for x in sequences]
    padded = [_padded(x.to(sequences[0].dtype), *gap, padding_value) for x, gap in zip(sequences, gaps, strict=True)]
    return shapes.stack(padded, 0 if batch_first else 1).contiguous()


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), enforce_sorted=enforce_sorted)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """A copy of each sequence. As in PyTorch, a batch whose time comes first is transposed in place."""
    rows = padded_sequences if batch_first else padded_sequences.transpose_(0, 1)
    return [row[:length].clone() for row, length in zip(rows, lengths.tolist(), strict=True)]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences, batch_first=True), batch_first=True)
