"""Launches on CUDA: one by one at first, and as one graph once they have been seen to repeat."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lazygrad.runtime.arguments import ArgumentTable
from lazygrad.runtime.cuda.dependencies import dependencies
from lazygrad.runtime.cuda.driver import BoundLaunch, Graph
from lazygrad.runtime.cuda.libcuda import TENSOR_MAP_BYTES, CudaError, is_out_of_memory, tensor_map_encoder
from lazygrad.runtime.cuda.timing import Stopwatch
from lazygrad.runtime.device import Executable, Timing
from lazygrad.runtime.launch import Launch, TensorMap
from lazygrad.runtime.memory import Buffer

RUNS_BEFORE_GRAPH = 2  # building a graph costs several runs, and many plans run only once
MAX_GRAPH_LAUNCHES = 1 << 15  # the memory for finding their dependencies grows as the square


class CudaExecutable(Executable):
    def __init__(self, stopwatch: Stopwatch, launches: Sequence[Launch]) -> None:
        self._stopwatch = stopwatch
        self._driver = driver = stopwatch.driver
        self._table = table = ArgumentTable(launches)
        addresses = table.address + 8 * np.arange(len(table.arguments), dtype=np.uint64)
        self._encoders = self._place_tensor_maps(addresses)
        self._calls = [
            BoundLaunch(launch, addresses[start : start + len(launch.arguments)])
            for launch, start in zip(launches, table.starts, strict=True)
        ]
        self._owners = [index for index, launch in enumerate(launches) for _ in launch.arguments]
        self._runs = 0
        self.graph: Graph | None = None
        with driver:
            for launch in launches:
                if launch.shared_bytes > launch.program.shared_limit:
                    driver.allow_shared(launch.program.function, launch.shared_bytes)
                    launch.program.shared_limit = launch.shared_bytes
            self._launchers = [driver.launcher(call) for call in self._calls]

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        with self._driver:
            self.bind(buffers, words)
            self.launch()

    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        with self._driver:
            self.bind(buffers, words)
            return self._stopwatch.time(self._launchers)

    def bind(self, buffers: Sequence[Buffer], words: bytes) -> None:
        """Update the arguments that have changed, and build the graph once it is due."""
        self._table.fill(buffers, words)
        if self._table.changed:
            self._follow_changes()
        if self._runs == RUNS_BEFORE_GRAPH and 1 < len(self._calls) <= MAX_GRAPH_LAUNCHES:
            self.graph = self._build_graph()
        self._runs += 1

    def launch(self) -> None:
        if self.graph is not None:
            self._driver.with_room(self.graph.launch)
        else:
            for start in self._launchers:
                self._driver.with_room(start)

    def _build_graph(self) -> Graph | None:
        waits = dependencies([call.launch for call in self._calls])
        try:
            return self._driver.with_room(lambda: self._driver.graph(self._calls, waits))
        except CudaError as error:
            if not is_out_of_memory(error):
                raise
            return None  # single launches do the same work

    def _follow_changes(self) -> None:
        values, changed = self._table.values, self._table.changed
        for argument in self._encoders.keys() & changed if self._encoders else ():
            self._encoders[argument](values[argument])
        if self.graph is not None:
            for call in {self._owners[argument] for argument in changed}:
                self.graph.update(call)
        changed.clear()

    def _place_tensor_maps(self, addresses: np.ndarray) -> dict[int, Callable[[int], None]]:
        """Give each map its own aligned bytes, point its address there, and return its encoder by argument."""
        maps = {i: argument for i, argument in enumerate(self._table.arguments) if isinstance(argument, TensorMap)}
        self._maps = np.zeros((len(maps) + 1) * TENSOR_MAP_BYTES, np.uint8)
        first = self._maps.ctypes.data + -self._maps.ctypes.data % TENSOR_MAP_BYTES
        addresses[list(maps)] = [first + place * TENSOR_MAP_BYTES for place in range(len(maps))]
        return {i: tensor_map_encoder(tensor, int(addresses[i])) for i, tensor in maps.items()}
