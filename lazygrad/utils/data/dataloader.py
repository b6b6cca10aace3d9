"""Joins a dataset, a sampler and a way to collate into an iterable of batches."""

from __future__ import annotations

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from lazygrad.core.device import cuda_count
from lazygrad.ops.random import Generator
from lazygrad.utils.data.collate import default_collate, default_convert, pin_batch
from lazygrad.utils.data.dataset import IterableDataset
from lazygrad.utils.data.fetch import Exhausted, Fetcher
from lazygrad.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, count_batches, draw_seed
from lazygrad.utils.data.workers import Worker, start_workers

T = TypeVar("T", covariant=True)


class DataLoader(Generic[T]):
    """Batches come in the sampler's order, whatever the number of workers. `in_order` is a hint."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self._streams = isinstance(dataset, IterableDataset)
        ordered = shuffle or sampler is not None
        for_workers = prefetch_factor or persistent_workers or multiprocessing_context
        for wrong, problem in (
            (num_workers < 0 or timeout < 0, "num_workers and timeout cannot be negative"),
            (prefetch_factor is not None and prefetch_factor < 1, "prefetch_factor must be positive"),
            (for_workers and not num_workers, "prefetch_factor, persistent_workers and a context need num_workers > 0"),
            (
                self._streams and (ordered or batch_sampler is not None),
                "an IterableDataset takes no shuffle or sampler",
            ),
            (shuffle and sampler is not None, "sampler excludes shuffle"),
            (
                batch_sampler is not None and (batch_size != 1 or ordered or drop_last),
                "batch_sampler excludes batch_size, shuffle, sampler and drop_last",
            ),
            (batch_size is None and drop_last, "batch_size=None excludes drop_last"),
        ):
            if wrong:
                raise ValueError(f"DataLoader: {problem}")
        if self._streams:
            sampler = itertools.repeat(None)
        elif sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn: Callable[[Any], Any] = collate_fn or (
            default_collate if self._auto_collation else default_convert
        )
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.prefetch_factor = (prefetch_factor or 2) if num_workers else None
        self.persistent_workers, self.multiprocessing_context = persistent_workers, multiprocessing_context
        self.pin_memory, self.pin_memory_device, self.in_order = pin_memory, pin_memory_device, in_order
        self._kept_workers: list[Worker] = []

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def __len__(self) -> int:
        if self._streams:
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._get_iterator()

    def _get_iterator(self) -> Iterator[Any]:
        fetcher = Fetcher(self.dataset, self.collate_fn, self._auto_collation, self.batch_size, self.drop_last)
        seed, indices = draw_seed(self.generator), iter(self._index_sampler)
        if self.num_workers and (self.worker_init_fn is not None or not fetcher.gathers):
            return _Epoch(self, _Prefetched(self, self._workers(fetcher, seed), indices))
        fetcher.begin_epoch()
        return _Epoch(self, map(fetcher.fetch, indices))

    def _workers(self, fetcher: Fetcher, seed: int) -> list[Worker]:
        if self._kept_workers and all(worker.process.is_alive() for worker in self._kept_workers):
            return self._kept_workers
        context = self.multiprocessing_context
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        workers = start_workers(context, self.num_workers, seed, fetcher, self.worker_init_fn)
        self._kept_workers = workers if self.persistent_workers else []
        return workers


class _Epoch(Iterator[Any]):
    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches
        self._pins = loader.pin_memory and cuda_count() > 0

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        batch = next(self._batches)
        if batch is Exhausted:
            raise StopIteration
        return pin_batch(batch) if self._pins else batch


class _Prefetched(Iterator[Any]):
    """Takes batches from the workers in turn, and asks each for another. A worker ends when nothing refers to it."""

    def __init__(self, loader: DataLoader[Any], workers: list[Worker], indices: Iterator[Any]) -> None:
        self._indices, self._timeout = indices, loader.timeout
        self._requests: deque[tuple[Worker, Any]] = deque()
        for worker in workers:
            worker.begin_epoch()
        for worker in workers * (loader.prefetch_factor or 1):
            self._ask(worker)

    def _ask(self, worker: Worker) -> None:
        for index in itertools.islice(self._indices, 1):
            self._requests.append((worker, worker.request(index)))

    def __next__(self) -> Any:
        while self._requests:
            worker, reply = self._requests.popleft()
            batch = None
            try:
                batch = worker.receive(reply, self._timeout)
            finally:  # also after an error, which the program may catch in order to skip the batch
                if batch is not Exhausted and worker.stop.alive:
                    self._ask(worker)
            if batch is not Exhausted:
                return batch
        raise StopIteration
