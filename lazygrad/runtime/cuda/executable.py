"""Launches on CUDA: one by one at first, and as one graph once they have been seen to repeat.

One graph serves all sizes. Before a run, the nodes whose arguments or blocks differ from the last run's are updated.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np

from lazygrad.runtime.arguments import ArgumentTable
from lazygrad.runtime.cuda.dependencies import dependencies
from lazygrad.runtime.cuda.driver import BoundLaunch, Graph
from lazygrad.runtime.cuda.libcuda import TENSOR_MAP_BYTES, CudaError, is_out_of_memory, tensor_map_encoder
from lazygrad.runtime.cuda.timing import Stopwatch
from lazygrad.runtime.device import Executable, Timing
from lazygrad.runtime.launch import Launch, TensorMap, Tiles
from lazygrad.runtime.memory import Buffer, abandon

RUNS_BEFORE_GRAPH = 2  # building a graph costs several runs, and many plans run only once
MAX_GRAPH_LAUNCHES = 1 << 15  # the memory for finding their dependencies grows as the square


class _Sizes(NamedTuple):
    blocks: Sequence[int]  # of each launch
    tiles: Sequence[Tiles]  # of each tensor map


class CudaExecutable(Executable):
    def __init__(self, launches: CudaLaunches, sizes: _Sizes | None = None) -> None:
        self.launches, self._sizes = launches, sizes or launches.first_sizes

    def resized(self, blocks: Sequence[int], tiles: Sequence[Tiles]) -> Executable:
        return CudaExecutable(self.launches, _Sizes(blocks, tiles))

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        with self.launches.driver:
            self.launches.bind(buffers, words, self._sizes)
            self.launches.launch(buffers)

    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        with self.launches.driver:
            self.launches.bind(buffers, words, self._sizes)
            return self.launches.time()


class CudaLaunches:
    """A list of launches in the driver's terms, with the arguments and sizes of their last run."""

    def __init__(self, stopwatch: Stopwatch, launches: Sequence[Launch]) -> None:
        self._stopwatch = stopwatch
        self.driver = driver = stopwatch.driver
        self._table = table = ArgumentTable(launches)
        addresses = table.address + 8 * np.arange(len(table.arguments), dtype=np.uint64)
        maps = {i: argument.tiles for i, argument in enumerate(table.arguments) if isinstance(argument, TensorMap)}
        self._maps = np.zeros((len(maps) + 1) * TENSOR_MAP_BYTES, np.uint8)
        first = self._maps.ctypes.data + -self._maps.ctypes.data % TENSOR_MAP_BYTES
        self._map_arguments = list(maps)
        self._map_places = {i: (n, first + n * TENSOR_MAP_BYTES) for n, i in enumerate(maps)}  # number, host address
        addresses[self._map_arguments] = [address for _, address in self._map_places.values()]
        self._calls = [
            BoundLaunch(launch, addresses[start : start + len(launch.arguments)])
            for launch, start in zip(launches, table.starts, strict=True)
        ]
        self._owners = [index for index, launch in enumerate(launches) for _ in launch.arguments]
        self.first_sizes = _Sizes([launch.blocks for launch in launches], list(maps.values()))
        self._sizes: _Sizes | None = self.first_sizes  # None while they are being changed
        self._runs = 0
        self.graph: Graph | None = None
        with driver:
            for launch in launches:
                if launch.shared_bytes > launch.program.shared_limit:
                    driver.allow_shared(launch.program.function, launch.shared_bytes)
                    launch.program.shared_limit = launch.shared_bytes
            self._launchers = [driver.launcher(call) for call in self._calls]

    def bind(self, buffers: Sequence[Buffer], words: bytes, sizes: _Sizes) -> None:
        """Update what has changed, and build the graph once it is due."""
        self._table.fill(buffers, words)
        if self._table.changed or sizes is not self._sizes:
            self._follow_changes(sizes)
        if self._runs == RUNS_BEFORE_GRAPH and 1 < len(self._calls) <= MAX_GRAPH_LAUNCHES:
            self.graph = self._build_graph()
        self._runs += 1

    def launch(self, buffers: Sequence[Buffer]) -> None:
        if self.graph is not None:
            self.driver.with_room(self.graph.launch)
            return
        try:
            for start in self._launchers:
                self.driver.with_room(start)
        except Exception:
            abandon([call.launch for call in self._calls[: self._launchers.index(start)]], buffers)
            raise

    def time(self) -> Timing:
        return self._stopwatch.time(self._launchers)

    def _build_graph(self) -> Graph | None:
        waits = dependencies([call.launch for call in self._calls])
        try:
            return self.driver.with_room(lambda: self.driver.graph(self._calls, waits))
        except CudaError as error:
            if not is_out_of_memory(error):
                raise
            return None  # single launches do the same work

    def _follow_changes(self, sizes: _Sizes) -> None:
        values, changed, calls = self._table.values, self._table.changed, self._calls
        old, self._sizes = self._sizes, None  # so if Ctrl-C or an error ends this early, the next run updates it all
        stale: set[int] = set()
        if sizes is not old:
            stale.update(compress(count(), map(ne, old.blocks, sizes.blocks)) if old else range(len(calls)))
            maps = self._map_arguments
            changed.update(compress(maps, map(ne, old.tiles, sizes.tiles)) if old else maps)
            for index in stale:
                calls[index].blocks = sizes.blocks[index]
        for argument in self._map_places.keys() & changed if self._map_places else ():
            number, destination = self._map_places[argument]
            tensor_map_encoder(sizes.tiles[number])(destination, values[argument])
        if self.graph is not None:
            for index in stale.union(map(self._owners.__getitem__, changed)):
                self.graph.update(index)
        changed.clear()
        self._sizes = sizes
