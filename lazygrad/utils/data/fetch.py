"""Loads one batch, in the main process or in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazygrad.ops import creation
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.data.collate import default_collate
from lazygrad.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at
from lazygrad.utils.data.sampler import started


class Exhausted:
    """A sentinel, used as the class itself: an iterable dataset has no more batches."""


@dataclass
class Fetcher:
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    stream: Iterator[Any] | None = None  # of an iterable dataset, during an epoch

    @property
    def gathers(self) -> bool:
        """Whether a batch is just some rows of a few tensors, which one gather from each can take."""
        inner = self.dataset
        while type(inner) is Subset:
            inner = inner.dataset
        plain = type(inner) is TensorDataset and all(isinstance(x, Tensor) for x in inner.tensors)
        return plain and self.batched and self.collate is default_collate

    def fetch(self, index: Any) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return self._next_of_stream()
        if self.gathers and all(type(i) is int or getattr(i, "ndim", None) == 0 for i in index):
            return self._gather(index)
        return self.collate(samples_at(self.dataset, index) if self.batched else self.dataset[index])

    def begin_epoch(self) -> None:
        self.stream = started(self.dataset) if isinstance(self.dataset, IterableDataset) else None

    def _next_of_stream(self) -> Any:
        if self.stream is None:
            self.begin_epoch()
        assert self.stream is not None
        samples = list(itertools.islice(self.stream, self.batch_size or 1))
        if len(samples) < (self.batch_size or 1):
            self.stream = iter(())  # the dataset's iterator may start again if it is asked
            if self.drop_last or not samples:
                return Exhausted
        return self.collate(samples if self.batch_size else samples[0])

    def _gather(self, indices: Any) -> list[Tensor]:
        dataset = self.dataset
        while type(dataset) is Subset:
            indices = [dataset.indices[i] for i in indices]
            dataset = dataset.dataset
        rows, size = np.array([int(i) for i in indices], np.int64), len(dataset)
        if ((rows < -size) | (rows >= size)).any():
            raise IndexError(f"indices from {rows.min()} to {rows.max()} are out of range for {size} samples")
        places = {device: creation.tensor(rows % size, device=device) for device in {x.device for x in dataset.tensors}}
        return [x.realize().index_select(0, places[x.device]) for x in dataset.tensors]
