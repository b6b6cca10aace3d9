"""A plan with its sizes given: its memory is laid out and its launches are ready, so it runs with no more thought."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping, Sequence
from typing import cast

from lazygrad.codegen import ir
from lazygrad.codegen.generate import Generated
from lazygrad.engine import diagnostics, pressure
from lazygrad.engine.picking import picker
from lazygrad.engine.plan import Plan
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import Number
from lazygrad.graph.index import Expr, evaluate
from lazygrad.runtime import activity, launch
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Executable
from lazygrad.runtime.distributed.executable import prepare
from lazygrad.runtime.memory import Allocation, Buffer, OutOfMemoryError, Spare
from lazygrad.runtime.process import interrupt
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.packing import lodge, pack
from lazygrad.settings import settings

_FORMATS = {dtypes.float32: "f4x", dtypes.float64: "d", dtypes.int64: "q"}
MAX_BLOCKS = (1 << 31) - 1
# Fused work can be on values that no memory could hold. These are minutes and days of work for one core.
MAX_POINTS_OF_A_CORE, MAX_PRODUCTS_OF_A_CORE = 1 << 38, 1 << 52


class BoundPlan:
    """Its buffers are the inputs, the outputs that need new memory, and the blocks of the temporaries."""

    def __init__(self, plan: Plan, sizes: Mapping[Expr, int], constants: Sequence[Number]) -> None:
        self.plan, self.sizes, self.constants, self.device = plan, sizes, constants, plan.device
        self.stepwise: pressure.Stepwise | None = None
        scheduled = plan.schedule
        homes = [scheduled.home(x) for x in scheduled.outputs]
        lasting = list(dict.fromkeys([*scheduled.inputs, *homes]))
        self._slots = {buffer: slot for slot, buffer in enumerate(lasting)}
        self._lodgings = lodge(plan.lifetimes, plan.first_uses, sizes, plan.device.alignment)
        others = {x: span for x, span in plan.lifetimes.items() if x not in self._lodgings}
        blocks, self._places = pack(others, sizes, plan.device.alignment)
        fresh = [evaluate(x.nbytes, sizes) for x in lasting[len(scheduled.inputs) :]]
        self.allocation = Allocation(plan.device.pool, fresh + blocks)
        self.output_bytes = sum(evaluate(x.nbytes, sizes) for x in scheduled.outputs)
        self._results = picker([self._slots[home] for home in homes])

        # Words are picked from the call's numbers, followed by the graph's constants and the sizes.
        self._rest = [*constants, *sizes.values()]
        self._words: dict[ir.Number, int] = {}
        parts = zip(plan.kernels, plan.programs, scheduled.loops, plan.undoable, strict=True)
        self.launches = [self._launch(*x) for x in parts]
        self._pick_words = picker([word.position for word in self._words])
        self._pack = struct.Struct("<" + "".join(_FORMATS[word.dtype] for word in self._words)).pack
        self.executable = prepare(plan.device, self.launches) if self.launches else None

    def _launch(self, kernel: Generated, program: object, loop: Loop, undoable: bool) -> launch.Launch:
        blocks, arguments = evaluate(kernel.blocks, self.sizes), tuple(map(self._argument, kernel.arguments))
        self._check_size(kernel.name, loop, blocks)
        home = self.plan.schedule.home
        unwritten = set(map(home, loop.reads)).difference(map(home, loop.writes))
        buffers = [x.buffer if isinstance(x, ir.TiledView) else x for x in kernel.arguments]
        only_read = frozenset(n for n, x in enumerate(buffers) if isinstance(x, terms.Buffer) and x in unwritten)
        sizes = blocks, kernel.threads, kernel.shared_bytes
        return launch.Launch(program, *sizes, arguments, only_read, undoable, kernel.starts_early)

    def _check_size(self, name: str, loop: Loop, blocks: int) -> None:
        points = sum(evaluate(count(x.outer + x.inner), self.sizes) for x in loop.members or [loop])
        limit = MAX_PRODUCTS_OF_A_CORE if loop.kind in ("contract", "attention") else MAX_POINTS_OF_A_CORE
        if blocks > MAX_BLOCKS or points > limit * self.device.target.cores:
            raise OutOfMemoryError(
                f"A tensor is too large for {self.device.name}: {name} would go through {points:,} elements. "
                "Check the sizes, and what has been broadcast."
            )

    def _place(self, buffer: terms.Buffer) -> tuple[int, int]:
        if buffer in self._slots:
            return self._slots[buffer], 0
        if buffer in self._lodgings:
            host, offset = self._lodgings[buffer]
            return self._slots[host], offset
        block, offset = self._places[buffer]
        return len(self._slots) + block, offset

    def _argument(self, source: ir.Argument) -> launch.Argument:
        if isinstance(source, terms.Buffer):
            return launch.Pointer(*self._place(source), evaluate(source.nbytes, self.sizes))
        if isinstance(source, ir.TiledView):
            (slot, offset), dtype = self._place(source.buffer), source.buffer.dtype
            shape = tuple(evaluate(x, self.sizes) for x in source.shape)
            start, *strides = (evaluate(x, self.sizes) * dtype.itemsize for x in (source.offset, *source.strides))
            return launch.TensorMap(slot, offset + start, dtype, shape, tuple(strides), source.box)
        if isinstance(source, Expr):
            source = ir.Number(list(self.sizes).index(source) - len(self.sizes), dtypes.int64)
        return launch.Word(self._words.setdefault(source, len(self._words)), source.dtype.itemsize)

    def words(self, numbers: list[Number]) -> bytes:
        picked = self._pick_words(numbers + self._rest)
        try:
            return self._pack(*picked)
        except OverflowError:  # a number too large for float32 becomes infinite
            return self._pack(*(word.dtype.convert(x) for word, x in zip(self._words, picked, strict=True)))

    def alone(self, loop: Loop) -> BoundPlan:
        return BoundPlan(self.plan.alone(loop), self.sizes, self.constants)

    def run(
        self, inputs: Sequence[Buffer], numbers: list[Number], spare: Spare = None, provenance: Provenance | None = None
    ) -> Sequence[Buffer]:
        if self.device.offloader is None:
            try:
                buffers = [*inputs, *self.allocation.take(spare)]
            except OutOfMemoryError:
                if not pressure.can_make_room(self.device):
                    raise
            else:
                return self.launch(buffers, numbers, provenance)
        return pressure.run(self, inputs, numbers, provenance)

    def launch(
        self, buffers: Sequence[Buffer], numbers: list[Number], provenance: Provenance | None
    ) -> Sequence[Buffer]:
        words = self.words(numbers) if self._words else b""
        if self.executable is not None:
            if watchers or settings.debug >= 2:
                self._launch_watched(self.executable, buffers, words, provenance)
            else:
                self.executable.run(buffers, words)
        counters.kernels_launched += self.plan.kernel_count
        return self._results(buffers)

    def _launch_watched(
        self, executable: Executable, buffers: Sequence[Buffer], words: bytes, provenance: Provenance | None
    ) -> None:
        start, timing = time.perf_counter(), None
        interrupt.hold()  # timed launches start one by one. Whoever takes the results releases it.
        if settings.debug >= 2 or any(x.wants_times(self) for x in watchers):
            timing = executable.run_timed(buffers, words)
        else:
            executable.run(buffers, words)
        activity.ended("launch", f"on {self.device.name}", start, kernels=self.plan.kernel_count)
        if timing is not None and settings.debug >= 2:
            diagnostics.times(self, timing())
        for watcher in tuple(watchers) if provenance else ():  # one may have begun in another thread meanwhile
            watcher.ran(self, cast(Provenance, provenance), timing)
