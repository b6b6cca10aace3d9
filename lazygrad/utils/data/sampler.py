"""Samplers choose the order of a dataset's indices. Those are Python numbers, so they are drawn on the host."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from lazygrad.graph.dtypes import float64
from lazygrad.graph.index import ceildiv
from lazygrad.ops.creation import as_tensor
from lazygrad.ops.random import Generator
from lazygrad.ops.random.defaults import next_key
from lazygrad.tensors.tensor import Tensor

T = TypeVar("T", covariant=True)


def draw_seed(generator: Generator | None) -> int:
    """A seed that follows `manual_seed`, and the saving and restoring of random state."""
    return next_key(generator) % (1 << 62)


def host_random(generator: Generator | None) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))


def _check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count <= 0:
        raise ValueError(f"{name} should be a positive integer, but got {name}={count!r}")


def started(source: Iterable[Any]) -> Iterator[Any]:
    """An iterator that outlives an error in the source, and never calls its `__iter__` again, which may rewind it."""
    return map(next, itertools.repeat(iter(source)))


def count_batches(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else ceildiv(items, size)


class Sampler(Generic[T]):
    """Subclasses define `__iter__`, and `__len__` if they can."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement should be a bool, but got {replacement!r}")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        random, size = host_random(self.generator), len(self.data_source)
        rounds = (
            random.integers(size, size=size) if self.replacement else random.permutation(size)
            for _ in range(0, len(self), size)
        )
        return itertools.islice((index for drawn in rounds for index in drawn.tolist()), len(self))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in host_random(self.generator).permutation(len(self)).tolist())

    def __len__(self) -> int:
        return len(self.indices)


def _on_host(weights: Any) -> Tensor:
    """The weights in float64. Those that are so already are shared, and a program may change them between epochs."""
    return as_tensor(weights.cpu() if isinstance(weights, Tensor) else weights, dtype=float64, device="cpu")


class WeightedRandomSampler(Sampler[int]):
    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        _check_count("num_samples", num_samples)
        self.weights = _on_host(weights)
        if self.weights.ndim != 1:
            raise ValueError(f"weights should have one dimension, but have shape {tuple(self.weights.shape)}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        weights = _on_host(self.weights).numpy(force=True)
        if not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise RuntimeError("weights must be finite and not negative, and not all zero")
        if not self.replacement and self.num_samples > np.count_nonzero(weights):
            raise RuntimeError(f"cannot draw {self.num_samples} of {np.count_nonzero(weights)} without replacement")
        drawn = host_random(self.generator).choice(
            len(weights), self.num_samples, self.replacement, weights / weights.sum()
        )
        return iter(drawn.tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        _check_count("batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last should be a bool, but got {drop_last!r}")
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        indices, least = started(self.sampler), self.batch_size if self.drop_last else 1
        while len(batch := list(itertools.islice(indices, self.batch_size))) >= least:
            yield batch

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
