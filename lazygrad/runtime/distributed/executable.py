"""Runs a plan that has collectives: its kernels in stretches, with the collectives between them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from lazygrad.graph.collective import Collective
from lazygrad.runtime.device import Device, Executable, Span, Timing
from lazygrad.runtime.distributed import mpi
from lazygrad.runtime.distributed.group import job
from lazygrad.runtime.launch import Access, Launch, Pointer, Word
from lazygrad.runtime.memory import Buffer

Step = Callable[[Sequence[Buffer], bytes], None]


def is_collective(launch: Launch) -> bool:
    """Whether a launch is a collective. Its two pointers, which may be equal, are what it sends and receives."""
    return isinstance(launch.program, Collective)


def prepare(device: Device, launches: Sequence[Launch]) -> Executable:
    return SplitExecutable(device, launches) if any(map(is_collective, launches)) else device.prepare(launches)


class SplitExecutable(Executable):
    """Launches with collectives among them.

    NCCL's collectives run beside the kernels that follow, until one of those touches their memory or the plan ends.
    That is decided from the bytes of each launch, so it is right however the memory was planned.
    """

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device, self._launches = device, launches
        self._group = job.groups[next(filter(is_collective, launches)).program.group]._root
        self._steps = [step for step in self._split(launches) if step is not None]

    def _split(self, launches: Sequence[Launch]) -> Iterator[Step | None]:
        kernels: list[Launch] = []
        flying: list[Access] = []
        for launch in launches:
            overlaps = is_collective(launch) and job.groups[launch.program.group]._uses_nccl(
                launch.program, self._device
            )
            if not overlaps and any(x.conflicts_with(y) for x in launch.accesses() for y in flying):
                yield from (self._stretch(kernels), _join)
                kernels, flying = [], []
            if is_collective(launch):
                yield from (self._stretch(kernels), self._collective(launch, overlaps))
                kernels = []
                flying += launch.accesses() if overlaps else ()
            else:
                kernels.append(launch)
        yield self._stretch(kernels)
        yield _join if flying else None

    def _stretch(self, kernels: Sequence[Launch]) -> Step | None:
        """A step for consecutive kernels. It gets only their buffers, since a run goes through all that it is given."""
        if not kernels:
            return None
        slots: dict[int, int] = {}

        def renumbered(launch: Launch) -> Launch:
            arguments = [
                x if isinstance(x, Word) else replace(x, slot=slots.setdefault(x.slot, len(slots)))
                for x in launch.arguments
            ]
            return replace(launch, arguments=tuple(arguments))

        executable = self._device.prepare(list(map(renumbered, kernels)))
        return lambda buffers, words: executable.run([buffers[slot] for slot in slots], words)

    def _collective(self, launch: Launch, on_nccl: bool) -> Step:
        what, (sent, received) = launch.program, launch.arguments
        assert isinstance(sent, Pointer) and isinstance(received, Pointer)
        intent = what.describe(sent.nbytes // what.dtype.itemsize) + " on NCCL" * on_nccl
        return partial(self._exchange, what, intent, on_nccl, sent, received)

    def _exchange(
        self,
        what: Collective,
        intent: str,
        on_nccl: bool,
        sent: Pointer,
        received: Pointer,
        buffers: Sequence[Buffer],
        words: bytes,
    ) -> None:
        group = job.groups[what.group]
        group._agree(intent)
        with group._world.exchanging():
            if on_nccl:
                addresses = (buffers[x.slot].handle + x.offset for x in (sent, received))
                job.communicator(self._device).start(what, *addresses, nbytes=sent.nbytes)  # type: ignore[misc]
            else:
                mpi.run(group._team, what, self._device, buffers, sent, received)

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        self._group._check()
        try:
            for step in self._steps:
                step(buffers, words)
        except BaseException as error:
            self._group._fail(error)
            if job.nccl is not None and not self._group._world.is_broken:
                job.nccl.join()  # the plan's memory is about to go back to the pool
            raise

    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        """Time each launch alone. A collective's time includes the wait for the other ranks."""
        timings: list[Timing] = []
        for are_collectives, launches in itertools.groupby(self._launches, is_collective):
            if are_collectives:
                timings.append([self._time_collective(launch, buffers, words) for launch in launches].copy)
            else:
                timings.append(self._device.prepare(list(launches)).run_timed(buffers, words))
        return lambda: [span for timing in timings for span in timing()]

    def _time_collective(self, launch: Launch, buffers: Sequence[Buffer], words: bytes) -> Span:
        self._device.synchronize()
        start = time.perf_counter()
        SplitExecutable(self._device, [launch]).run(buffers, words)
        self._device.synchronize()
        return Span(start, time.perf_counter())


def _join(buffers: Sequence[Buffer], words: bytes) -> None:
    assert job.nccl is not None
    job.nccl.join()
