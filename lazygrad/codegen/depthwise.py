"""What the templates of depthwise convolution share: strips of neighbouring windows, which load each element once.

Lanes of a vector, or neighbouring threads, lie along the contiguous axis: the channels, or else the columns. A strip
runs along the next axis in memory, and the taps along that axis are written out. Loops run over the other taps. So 8
windows of 7 taps take 14 loads of the image for 56 multiplications, and need neither shared memory nor a barrier.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.build import replaced
from lazygrad.graph.index import Index, ceildiv, power_of_two, round_up, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.depthwise import Sweep
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Conditions

MAX_STRIP = 8  # windows
MAX_WRITTEN_TAPS = 11  # along a strip. A longer filter is taken in pieces of about `MAX_STRIP` taps.


class Strips:
    """The windows of a `Depthwise` or a `DepthwiseWeight`, cut into strips.

    `grid` counts the strips along each spatial axis. A strip is named by its place in that grid.
    """

    def __init__(self, b: Writer, loop: Loop, lanes: int = 1) -> None:
        self.b, self.items, self.lanes = b, Items(loop), lanes
        self.routine, image = self.items.routine, self.items.operand_shapes[0]
        self.dtype = dtypes.widened(self.items.operands[0].dtype)
        self.batch, self.channels, self.space = image[0], self.routine.filters, self.routine.space(image)
        self.counts = self.items.sizes or self.routine.space(self.items.operand_shapes[1])  # of windows
        self.axis = len(self.space) - (1 if self.routine.channels_last else 2)
        self.sweep = sweep = self.routine.sweeps[self.axis]
        self.gap = sweep.dilation if sweep.step == sweep.spacing == 1 else 1  # so that dilated windows overlap too
        windows = ceildiv(typical(self.counts[self.axis]), self.gap)
        self.length = round_up(ceildiv(windows, ceildiv(windows, MAX_STRIP)), sweep.spacing)
        self.piece = sweep.taps if sweep.taps <= MAX_WRITTEN_TAPS else round_up(MAX_STRIP, sweep.spacing)
        strips = ceildiv(self.counts[self.axis], self.length * self.gap) * self.gap
        self.grid = replaced(self.counts, self.axis, strips)

    def windows(self, strip: Sequence[Index]) -> list[tuple[Index, ...]]:
        """The place of each window of a strip. The last ones may lie outside the result."""
        first = strip[self.axis] // self.gap * self.gap * self.length + strip[self.axis] % self.gap
        return [replaced(tuple(strip), self.axis, first + n * self.gap) for n in range(self.length)]

    def inside(self, window: Sequence[Index]) -> Conditions:
        return tuple(count - 1 - at for at, count in zip(window, self.counts, strict=True))

    def zeros(self, count: int) -> list[Val]:
        """Variables for so many sums."""
        b, zero = self.b, self.b.const(0, self.dtype)
        if b.target.is_gpu and self.lanes > 1:
            return [Lanes(b.variable("sum", zero) for _ in range(self.lanes)) for _ in range(count)]
        return [b.variable("sum", b.splat(zero, self.lanes)) for _ in range(count)]

    def add_product(self, total: Val, x: Val, y: Val) -> None:
        b = self.b
        grown = b.op(Op.FMA, x, y, b.each(b.read, total))
        for variable, value in zip(total, grown, strict=True) if isinstance(total, Lanes) else [(total, grown)]:
            b.assign(variable, value)

    def read(self, operand: int, at: Sequence[Index], mask: Conditions, padding: Conditions = ()) -> Val:
        """An element in the precision of the sums. It is zero where `padding` fails. `mask` guards memory."""
        b = self.b
        value = compute(b, Op.CAST, [self.items.read(ElementEmitter(b), operand, at, mask)], self.dtype)
        return b.select(b.holds(padding), value, 0)

    def _pixel(self, batch: Index, channel: Index, place: Sequence[Index], mask: Conditions) -> Val:
        """An element of the padded image. Only the strip's axis and lanes may still lie outside."""
        b, column, step = self.b, place[-1], self.routine.sweeps[-1].step
        is_strided = b.width(column) > 1 and 1 < step <= 4
        if is_strided:  # neighbours and a shuffle beat a gather
            place = (*place[:-1], b.at_lane(column, 0) + b.lane(power_of_two(self.lanes * step)))
        open_axes = [axis for axis, at in enumerate(place) if axis == self.axis or b.width(at) > 1]
        padding = tuple(x for axis in open_axes for x in _within(place[axis], self.space[axis]))
        # All lanes share the load of a lone column, even if the first lane lies in the padding.
        mask += tuple(x for x in padding if self.space[-1] != 1 or b.width(x) == 1)
        value = self.read(0, self.routine.arranged(batch, channel, place), mask, padding)
        if not is_strided:
            return value
        value = b.splat(value, b.width(place[-1]))
        return b.shuffle(value, value, range(0, self.lanes * step, step))

    def meetings(
        self, batch: Index, channel: Index, window: Sequence[Index], tap: Sequence[Index], taps: int, mask: Conditions
    ) -> Iterator[tuple[Val, int, int]]:
        """Each element under a strip, with a window and a tap that meet it. It skips a strip that lies in the padding.

        Along the strip, the two are counted from `window` and `tap`, and there are so many taps. `channel` is that of
        the result, and `tap` ends with a channel of its group.
        """
        b, sweep = self.b, self.sweep
        channel = channel // self.routine.fan_out * self.routine.fan_in + tap[-1]
        axes = zip(window, tap[:-1], self.routine.sweeps, strict=True)
        corner = tuple(i * s.step + t * s.dilation - s.before for i, t, s in axes)
        place = tuple(at // s.spacing for at, s in zip(corner, self.routine.sweeps, strict=True))
        pairs = defaultdict(list)
        for n in range(self.length):
            for t in range(taps):
                distance = n * self.gap * sweep.step + t * sweep.dilation
                if (distance - sweep.before) % sweep.spacing == 0:  # strips and pieces start at multiples of that
                    pairs[distance].append((n, t))
        across = (axis for axis, at in enumerate(place) if axis != self.axis and b.width(at) == 1)
        with b.when(b.holds(tuple(x for axis in across for x in _within(place[axis], self.space[axis])))):
            for distance in sorted(pairs):
                at = replaced(place, self.axis, (corner[self.axis] + distance) // sweep.spacing)
                value = self._pixel(batch, channel, at, mask)
                yield from ((value, n, t) for n, t in pairs[distance])

    def filtered(self, batch: Index, channel: Index, strip: Sequence[Index], mask: Conditions = ()) -> list[Val]:
        """The result for each window of a strip. The mask is that of the channels."""
        b, sums, window = self.b, self.zeros(self.length), self.windows(strip)[0]
        with ExitStack() as loops:
            tap = tuple(
                0 if axis == self.axis else loops.enter_context(_taps_that_land(b, sweep, window[axis]))
                for axis, sweep in enumerate(self.routine.sweeps)
            )
            tap += (loops.enter_context(b.loop("member", self.routine.fan_in)),)
            for first, taps in self._pieces():
                for value, n, t in self.meetings(batch, channel, window, replaced(tap, self.axis, first), taps, mask):
                    weight = self.read(1, (*replaced(tap, self.axis, first + t), channel), mask)
                    self.add_product(sums[n], value, weight)
        return [b.each(b.read, total) for total in sums]

    def _pieces(self) -> Iterator[tuple[Index, int]]:
        """The first tap of each piece of the filter along a strip, and how many it has."""
        whole, rest = divmod(self.sweep.taps, self.piece)
        if whole:
            with self.b.loop("piece", whole) as piece:
                yield piece * self.piece, self.piece
        if rest:
            yield whole * self.piece, rest

    def write(self, batch: Index, channel: Index, strip: Sequence[Index], sums: list[Val], mask: Conditions) -> None:
        for window, total in zip(self.windows(strip), sums, strict=True):
            at = self.routine.arranged(batch, channel, window)
            self.items.write(ElementEmitter(self.b), at, {0: total}, mask + self.inside(window))

    @property
    def tap_grid(self) -> tuple[int, ...]:
        """How many sets of taps the weight's gradient has along each axis. One set is summed at a time."""
        return replaced(self.routine.kernel, self.axis, ceildiv(self.sweep.taps, self.piece))

    def sum_share(self, share: Index, column: Index, channel: Index, taps: Sequence[Index], mask: Conditions) -> None:
        """Write one share's partial sums of the weight's gradient, for a place in `tap_grid`."""
        b, routine, sums = self.b, self.routine, self.zeros(self.piece)
        tap = replaced(tuple(taps), self.axis, taps[self.axis] * self.piece)
        grid = (self.batch, *self.grid[:-1], ceildiv(self.grid[-1], routine.columns))
        strips = index.product(grid)
        each = ceildiv(strips, routine.shares)
        with b.loop("strip", each, index.minimum(strips - share * each, each)) as n:
            batch, *strip = named(b, index.unflatten(b.guarded(share * each + n, strips), grid), grid)
            windows = self.windows((*strip[:-1], strip[-1] * routine.columns + column))
            for value, window, t in self.meetings(batch, channel, windows[0], tap, self.piece, mask):
                inside = self.inside(windows[window])
                g = self.read(1, routine.arranged(batch, channel, windows[window]), mask + inside, inside)
                self.add_product(sums[t], value, g)
        for t, total in enumerate(sums):
            at = routine.arranged_sums(share, column, channel, replaced(tap, self.axis, tap[self.axis] + t))
            exists = self.sweep.taps - 1 - tap[self.axis] - t
            self.items.write(ElementEmitter(b), at, {0: b.each(b.read, total)}, (*mask, exists))


def named(b: Writer, coordinates: Sequence[Index], extents: Sequence[Index]) -> list[Index]:
    """The coordinates as variables, which keeps divisions out of the offsets that are made from them."""
    pairs = zip(coordinates, extents, strict=True)
    return [at if isinstance(at, int) or b.width(at) > 1 else b.name(b.index(at), extent) for at, extent in pairs]


def _within(at: Index, extent: Index) -> Conditions:
    return at, extent - 1 - at


@contextmanager
def _taps_that_land(b: Writer, sweep: Sweep, window: Index) -> Iterator[Index]:
    """A loop over a window's taps, without those that fall between the elements of a spaced image."""
    common, start = math.gcd(sweep.dilation, sweep.spacing), window * sweep.step - sweep.before
    period = sweep.spacing // common
    first = start // common * -pow(sweep.dilation // common, -1, period) % period
    with b.loop("tap", ceildiv(sweep.taps, period)) as n:
        tap = first + n * period
        with b.when(b.holds((sweep.taps - 1 - tap, -(start % common)))):
            yield tap
