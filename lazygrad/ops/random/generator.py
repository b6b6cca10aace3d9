"""A stream of random numbers: a seed, and a count of the calls made. Each call gets a key of its own."""

from __future__ import annotations

import copy
import functools
import operator
import secrets
from typing import Any

import numpy as np

from lazygrad.core import device as devices
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import ChangingInt
from lazygrad.core.deferred_checks import read
from lazygrad.core.tracer import current_tracer
from lazygrad.graph import dtypes
from lazygrad.ops.creation import tensor
from lazygrad.ops.random.state import GPU_START, Position, State, pack_long, pack_short, unpack
from lazygrad.runtime.process import fork_safe_lock

__all__ = ["Generator"]

_MASK = (1 << 64) - 1
_FIRST_SEED = 67280421310721  # as in PyTorch
lock = fork_safe_lock()  # of all generators


def _mix(x: int) -> int:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


_mixed_seed = functools.lru_cache(maxsize=16)(_mix)


def seed_bits(seed: int) -> int:
    seed = operator.index(seed)
    if not -(1 << 63) <= seed <= _MASK:
        raise ValueError(f"manual_seed: {seed} does not fit in 64 bits")
    return seed & _MASK


def system_seed() -> int:
    current_tracer().refuse("it took a seed from the operating system")
    return secrets.randbits(63)


class Generator:
    """A stream of random numbers. It can be used on any device, and gives the same draws on each."""

    def __init__(self, device: devices.device | str | int = "cpu") -> None:
        self.device = devices.device(device)
        self._seed, self._calls = _FIRST_SEED, self._start
        current_tracer().repeat(self._move, self._position())  # each call of a jitted function makes a new one

    @property
    def _start(self) -> int:
        return 0 if self.device.type == "cpu" else GPU_START

    def manual_seed(self, seed: int) -> Generator:
        current_tracer().repeat(self._reseed, seed)
        return self

    def _reseed(self, seed: int) -> None:
        with lock:
            self._load(State(Position(seed_bits(seed), self._start)))

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(system_seed()).initial_seed()

    def initial_seed(self) -> int:
        current_tracer().refuse("it read the seed of a generator")
        return self._position().seed

    def get_state(self) -> Tensor:
        current_tracer().refuse("it read the state of a generator")
        with lock:
            data = pack_long(self._save()) if self.device.type == "cpu" else pack_short(self._position())
        return tensor(np.frombuffer(data, np.uint8), device="cpu")

    def set_state(self, new_state: Tensor) -> Generator:
        if not isinstance(new_state, TensorBase) or new_state.dtype is not dtypes.uint8:
            raise TypeError("the state of a generator is a tensor of uint8")
        state = unpack(read(new_state).tobytes())
        with lock:
            self._load(state)
        return self

    def clone_state(self) -> Generator:
        """A new generator that goes on from where this one is."""
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        current_tracer().refuse("it read the state of a generator")
        seed, calls = self._position()
        return Generator, (self.device,), {"device": self.device, "_seed": seed, "_calls": calls}

    def _position(self) -> Position:
        with lock:
            return Position(self._seed, self._calls)

    def _move(self, position: Position) -> None:
        with lock:
            self._seed, self._calls = position

    def _save(self) -> State:
        return State(self._position())

    def _load(self, state: State) -> None:
        self._move(state.position)

    def _reserve(self) -> list[ChangingInt]:
        with lock:
            self._calls = calls = self._calls + 1
            seed = self._seed
        key = _mix(_mixed_seed(seed) + calls * 0x9E3779B97F4A7C15 & _MASK)
        return [ChangingInt(key - (key >> 63 << 64))]
