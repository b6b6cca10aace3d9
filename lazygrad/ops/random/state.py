"""The saved state of a generator, in layouts that PyTorch's generators accept.

PyTorch draws other numbers, so a state that crosses over in either direction acts as a seed: the same state always
gives the same draws, and different states give different ones.
"""

from __future__ import annotations

import hashlib
import struct
from typing import NamedTuple

import numpy as np

GPU_START = 1 << 58  # a GPU counts its calls from here, so one seed gives it other numbers than the CPU

# 16 bytes: PyTorch's state for CUDA, a seed and an offset that 4 divides. Ours sets a high bit of the offset.
# Without that bit it is PyTorch's, or the seed and count of file format 1, in which all devices had one stream.
_SHORT = struct.Struct("<QQ")
_MARK = 1 << 62

# 5056 bytes: PyTorch's state for the CPU. That is a seed, three cursors, the 624 words of a Mersenne Twister in
# 8 bytes each, and cached normal numbers. Our fields are the first words, which PyTorch's next draw scrambles.
_HEAD = struct.Struct("<QiiQ")
_FIELDS = struct.Struct("<8sQ??QQ2x")
_MAGIC = b"lazygrad"
_WORDS = 624
_LONG_SIZE = 5056


class Position(NamedTuple):
    """A place in a stream of random numbers."""

    seed: int
    calls: int


class State(NamedTuple):
    position: Position
    gpu: Position | None = None  # of the default device, if that is a GPU
    is_shared: bool = False  # all devices draw from this one stream


def pack_short(position: Position) -> bytes:
    return _SHORT.pack(position.seed, _MARK | position.calls << 2)


def pack_long(state: State) -> bytes:
    (seed, calls), gpu = state.position, state.gpu
    fields = _FIELDS.pack(_MAGIC, calls, state.is_shared, gpu is not None, *(gpu or (0, 0)))
    filler = hashlib.shake_128(_SHORT.pack(seed, calls)).digest(4 * _WORDS - len(fields))
    words = np.frombuffer(fields + filler, "<u4").astype("<u8")
    return (_HEAD.pack(seed, 1, 1, 0) + words.tobytes()).ljust(_LONG_SIZE, b"\0")


def unpack(data: bytes) -> State:
    if len(data) == _SHORT.size:
        seed, offset = _SHORT.unpack(data)
        calls = offset % _MARK >> 2 if offset & _MARK else offset % GPU_START
        return State(Position(seed, calls), is_shared=not offset & _MARK)
    if len(data) != _LONG_SIZE:
        raise RuntimeError(f"the state of a generator has {_LONG_SIZE} or {_SHORT.size} bytes, not {len(data)}")
    seed, left, is_seeded, cursor = _HEAD.unpack_from(data)
    if not (is_seeded and 0 < left <= _WORDS and cursor <= _WORDS):
        raise RuntimeError("these bytes are not the state of a generator: they hold an invalid mt19937 state")
    words = np.frombuffer(data, "<u8", _WORDS, _HEAD.size).astype("<u4")
    magic, calls, is_shared, has_gpu, gpu_seed, gpu_calls = _FIELDS.unpack_from(words.tobytes())
    if magic != _MAGIC:
        return State(Position(seed, int.from_bytes(hashlib.shake_128(data).digest(7), "little")))
    gpu = Position(gpu_seed, gpu_calls % (2 * GPU_START)) if has_gpu else None
    return State(Position(seed, calls % (2 * GPU_START)), gpu, is_shared)
