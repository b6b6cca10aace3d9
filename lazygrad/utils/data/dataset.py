"""Datasets, and ways to join and split them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from lazygrad.ops.random import Generator
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.data.sampler import host_random

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """Subclasses define `__getitem__` and `__len__`, and may define `__getitems__` to load a list of indices."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: Any) -> Dataset[T]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T], Iterable[T]):
    """Subclasses define `__iter__`. Every worker iterates its own copy: `get_worker_info` tells them apart."""

    def __add__(self, other: Any) -> Dataset[T]:
        return ChainDataset([self, other])


def samples_at(dataset: Any, indices: Sequence[Any]) -> list[Any]:
    load = getattr(dataset, "__getitems__", None)
    return load(indices) if load else [dataset[i] for i in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    def __init__(self, *tensors: Tensor) -> None:
        if len({x.shape[0] for x in tensors}) > 1:
            raise AssertionError(f"Size mismatch between tensors: {[tuple(x.shape) for x in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]


class Subset(Dataset[T]):
    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        if type(self).__getitem__ is not Subset.__getitem__:  # a subclass changes each sample
            return [self[i] for i in indices]
        return samples_at(self.dataset, [self.indices[i] for i in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[T]):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(x, IterableDataset) for x in self.datasets):
            raise AssertionError("ConcatDataset needs at least one dataset, and takes no IterableDataset")
        self.cumulative_sizes = self.cumsum(self.datasets)

    @staticmethod
    def cumsum(sequence: Iterable[Any]) -> list[int]:
        return list(itertools.accumulate(map(len, sequence)))

    def __getitem__(self, index: int) -> T:
        if index < -len(self):
            raise ValueError(f"index {index} is out of range for {len(self)} samples")
        index = index + len(self) if index < 0 else index
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset[Any]]:
    """Disjoint random subsets, of the given lengths or of fractions that add up to 1."""
    total, counts = len(dataset), [int(n) for n in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for i in range(total - sum(counts)):
            counts[i % len(counts)] += 1
    if sum(counts) != total or min(lengths) < 0:
        raise ValueError(f"lengths {list(lengths)} add up neither to 1 nor to the dataset's length, {total}")
    order = iter(host_random(generator).permutation(total).tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]
