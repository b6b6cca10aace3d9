"""The state of random numbers: a seed, and a count of the calls made. Each call gets a key of its own."""

from __future__ import annotations

import functools
import operator
import secrets
import struct
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from lazygrad.graph import dtypes
from lazygrad.tensors import device as devices
from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.composite import ChangingInt
from lazygrad.tensors.faults import read
from lazygrad.tensors.jit.spies import current_trace
from lazygrad.tensors.ops.creation import tensor

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_MASK = (1 << 64) - 1
_STATE = struct.Struct("<QQ")  # the seed, and the count
_lock = threading.Lock()


def _mix(x: int) -> int:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


_mixed_seed = functools.lru_cache(maxsize=16)(_mix)


class Generator:
    """A stream of random numbers. It gives the same draws on every device, whichever one it was made for."""

    def __init__(self, device: devices.device | str | int = "cpu") -> None:
        self.device = devices.device(device)
        self._seed = self._calls = 0

    def manual_seed(self, seed: int) -> Generator:
        if (trace := current_trace()) is not None:
            trace.repeat(self.manual_seed, seed)
            return self
        seed = operator.index(seed)
        if not -(1 << 63) <= seed <= _MASK:
            raise ValueError(f"manual_seed: {seed} does not fit in 64 bits")
        self._seed, self._calls = seed & _MASK, 0
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        if (trace := current_trace()) is not None:
            trace.refuse("it read the state of a generator")
        return tensor(np.frombuffer(_STATE.pack(self._seed, self._calls), np.uint8), device="cpu")

    def set_state(self, new_state: Tensor) -> Generator:
        if not isinstance(new_state, TensorBase) or new_state.dtype is not dtypes.uint8:
            raise TypeError("the state of a generator is a tensor of uint8")
        if new_state.shape != (_STATE.size,):
            raise RuntimeError(f"the state of a generator has {_STATE.size} bytes, not {new_state.shape.numel()}")
        self._seed, self._calls = _STATE.unpack(read(new_state).tobytes())
        return self

    def _reserve(self) -> list[ChangingInt]:
        with _lock:
            self._calls = calls = self._calls + 1
        key = _mix(_mixed_seed(self._seed) + calls * 0x9E3779B97F4A7C15 & _MASK)
        return [ChangingInt(key - (key >> 63 << 64))]


default_generator = Generator()
default_generator.seed()


def next_key(generator: Generator | None = None) -> ChangingInt:
    """Reserve the random numbers of one call."""
    source = default_generator if generator is None else generator
    trace = current_trace()
    return (source._reserve() if trace is None else trace.draw(source._reserve))[0]


def manual_seed(seed: Any) -> Generator:
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
