"""Attention for a single query, as in decoding. A block takes one head, or a cluster of blocks shares it.

A team of threads takes a few keys at a time, and each member some features of them. It keeps a running softmax of its
own, so the teams meet only at the end. Keys beyond a bound that is known on the device are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.attention import Attention
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.bundle import write_bundle
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.overlap import wait_for_earlier_kernels
from lazygrad.codegen.gpu.teams import Team, across_team, exchanged
from lazygrad.codegen.product import fetch
from lazygrad.codegen.visibility import last_keys
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index, ceildiv, power_of_two
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MAX_CLUSTER
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.forwarding import newest_row
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.terms import Buffer
from lazygrad.schedule.tuning.operands import Operand

STEPS = 4  # keys that a team loads before it uses any
MIN_THREADS, MAX_THREADS = 128, 512
CLUSTER_THREADS = 256  # of each block in a cluster. More would leave the next products no registers for their loads.
GROWN = 1024  # keys to be ready for, if their number changes


class _Share(NamedTuple):
    team: Team
    parts: int  # blocks for each head


class _Softmax(NamedTuple):
    """Sums over some keys, of their weights relative to the peak and of their weighted values."""

    peak: ir.Reg
    total: ir.Reg
    sums: list[ir.Reg]


def write_single_query(b: Writer, loop: Loop) -> None:
    """Write the attention, and the writes into its cache that run beside it."""
    attention = (loop.members or (loop,))[-1]
    share = _choose_share(b, attention)
    b.cluster = share.parts

    def write(b: Writer, member: Loop) -> None:
        return _Head(b, member, share, loop.steady).write() if member is attention else _write_beside(b, member, share)

    return write_bundle(b, loop, write) if loop.members else write(b, loop)


def _choose_share(b: Writer, loop: Loop) -> _Share:
    (scores,), keys, heads = loop.find(Op.SCORES), count(loop.inner), index.hint(count(loop.roles.batch))
    width = power_of_two(index.high(index.maximum(scores.attr.extent, count(loop.roles.columns))))
    lanes = min(max(16 // scores.args[0].dtype.itemsize, width // b.target.lockstep), width)
    keys = keys if isinstance(keys, int) else max(index.hint(keys), GROWN)
    busy, parts = power_of_two(keys * width // (lanes * STEPS)), 1  # the threads that could all take keys at once
    wants_cluster = b.target.has_clusters and busy > MAX_THREADS
    most_parts = min(MAX_CLUSTER, b.target.cores // max(heads, 1)) if wants_cluster else 1
    while 2 * parts <= most_parts and busy > parts * CLUSTER_THREADS:
        parts *= 2
    most = CLUSTER_THREADS if parts > 1 else MAX_THREADS if heads <= b.target.cores else MIN_THREADS
    return _Share(Team(width // lanes, block_size(b, min(max(busy // parts, MIN_THREADS), most)), lanes=lanes), parts)


def _write_beside(b: Writer, loop: Loop, share: _Share) -> None:
    points, threads = count(loop.outer), share.team.threads
    block, thread = b.launch(ceildiv(points, threads * share.parts) * share.parts, threads)
    place = block * threads + thread
    wait_for_earlier_kernels(b)
    with b.when(b.holds((points - 1 - place,))):
        ElementEmitter(b).at(loop.outer, b.guarded(place, points)).store(loop.stores)


class _Stream:
    """The keys or the values of a head, of which one may be newer than their buffer."""

    def __init__(self, head: _Head, operand: Operand) -> None:
        self.head, self.row = head, newest_row(operand.term, head.attention.key)
        self.old = Operand(self.row.old, operand.free, operand.summed) if self.row else operand
        self.new: ir.Array | None = None

    @property
    def buffers(self) -> set[Buffer]:
        """What its loads need."""
        roots = [self.old.term, *(terms.sources_of([self.row.position]) if self.row else ())]
        return {x.buffer for x in terms.accesses(roots)}

    def is_new(self, key: Index) -> ir.Reg:
        assert self.row
        b, position = self.head.b, self.head.batch.index(self.row.position)
        dtype = b.index_type(key - position)
        return b.op(Op.EQ, b.index(key, dtype), b.index(position, dtype))

    def load(self, key: Index) -> Val:
        b, keys = self.head.b, self.head.attention.key.extent
        if self.row:  # a load beyond the end touches no memory
            key = b.name(b.select(self.is_new(key), b.index(keys, (own := b.index(key)).dtype), own), keys + 1)
        return fetch(self.old, self.head.batch, key, self.head.feature, self.old.term.dtype)

    def floats(self, key: Index, loaded: Val) -> list[ir.Reg]:
        b = self.head.b
        floats = self.head.each_lane(compute(b, Op.CAST, [loaded], float32))
        if self.new is None:
            return floats
        variables = [b.variable("element", x) for x in floats]
        with b.when(self.is_new(key)):
            for variable, x in zip(variables, self.head.each_lane(b.load(self.new, self.head.feature)), strict=True):
                b.assign(variable, x)
        return list(map(b.read, variables))


class _Head:
    def __init__(self, b: Writer, loop: Loop, share: _Share, steady: frozenset[Buffer]) -> None:
        self.b, (self.team, self.parts), self.steady = b, share, steady
        self.attention = attention = Attention(loop.changed(roles=loop.roles._replace(rows=(index.loop("row", 1),))))
        block, self.thread = b.launch(attention.batches * self.parts, self.team.threads)
        which, self.part = index.unflatten(block, (attention.batches, self.parts))
        self.batch = ElementEmitter(b).at(loop.roles.batch, which)
        self.width = self.team.size * self.team.lanes
        self.feature = self.team.member(self.thread) * self.team.lanes + b.lane(self.team.lanes)
        ((self.scores, (self.query, keys)),) = attention.scores.items()
        self.keys, self.values = _Stream(self, keys), _Stream(self, attention.values[0])
        self.tile = STEPS * self.parts * self.team.teams  # keys of one turn

    def each_lane(self, x: Val) -> list[ir.Reg]:
        return list(x) if isinstance(x, Lanes) else [x] * self.team.lanes

    def write(self) -> None:
        b, streams = self.b, (self.keys, self.values)
        is_early = all(self.steady >= x.buffers for x in streams)
        if self.parts > 1:  # a block's shared memory can be written only once that has started
            _sync_cluster(b)
        if not is_early:
            wait_for_earlier_kernels(b)
        loaded = self.load(0)
        if is_early:
            self.prefetch([self.query.term, *(x.row.new for x in streams if x.row)])
            wait_for_earlier_kernels(b)
        turns = self.later_turns()
        query = self.stage(self.query, 0)
        for number, stream in enumerate(streams, 1):
            if stream.row:
                stream.new = self.stage(Operand(stream.row.new, (), stream.old.summed), number)
        b.barrier()
        own = self.each_lane(b.load(query, self.feature))
        softmax = self.add_keys(None, own, 0, loaded)
        if turns != 0:
            peak, total, *sums = variables = [b.variable("running", x) for x in _flat(softmax)]
            with b.loop("turn", ceildiv(self.attention.key.extent, self.tile), turns) as turn:
                before = _Softmax(b.read(peak), b.read(total), list(map(b.read, sums)))
                after = self.add_keys(before, own, turn + 1, self.load(turn + 1))
                for variable, x in zip(variables, _flat(after), strict=True):
                    b.assign(variable, x)
            softmax = _Softmax(b.read(peak), b.read(total), list(map(b.read, sums)))
        self.finish(softmax)

    def prefetch(self, rows: list[terms.Term]) -> None:
        """Bring into L2 what the staged rows read of the plan's inputs, such as a norm's weights."""
        for buffer, offset, mask in terms.accesses(rows) if self.b.target.overlaps_kernels else ():
            features = [x for x in index.variables(offset) if x.kind == "loop" and x not in self.batch.values]
            if buffer in self.steady and len(features) == 1 and not mask and not index.data_in(offset):
                point = self.batch.at(features, self.b.clamped(self.thread, features[0].extent))
                self.b.prefetch(buffer, point.index(offset))

    def later_turns(self) -> Index:
        attention = self.attention
        last, keys = attention.key.extent - 1, attention.key.extent
        if index.high(keys) <= self.tile:
            return 0
        for bound in last_keys(attention.weights, attention.nothing, attention.key):
            last = index.minimum(last, self.batch.index(terms.position(bound, keys)))
        return last // self.tile

    def stage(self, operand: Operand, number: int) -> ir.Array:
        """A row in shared memory. A thread computes one element, and other threads take the next row's."""
        b, threads = self.b, self.team.threads
        array = b.array("row", float32, "shared", self.width)
        for first in range(0, self.width, threads):
            column = first + (self.thread + -number * max(self.width, b.target.lockstep) % threads) % threads
            with b.when(b.holds((self.width - 1 - column,))):
                column = b.guarded(column, self.width)
                b.store(array, column, fetch(Operand(operand.term, (), operand.summed), self.batch, 0, column, float32))
        return array

    def places(self, turn: Index) -> list[Index]:
        """The team's keys, which may lie past the end. The blocks take turns, so a bound spares all alike."""
        first = turn * self.tile + self.part * self.team.teams + self.team.number(self.thread)
        return [first + step * self.tile // STEPS for step in range(STEPS)]

    def load(self, turn: Index) -> list[list[Val]]:
        keys = [self.b.clamped(x, self.attention.key.extent) for x in self.places(turn)]
        return [list(map(stream.load, keys)) for stream in (self.keys, self.values)]

    def add_keys(self, before: _Softmax | None, query: list[ir.Reg], turn: Index, loaded: list[list[Val]]) -> _Softmax:
        b, attention, places = self.b, self.attention, self.places(turn)
        keys = [b.clamped(x, attention.key.extent) for x in places]
        parts = [_dot(b, query, self.keys.floats(*x)) for x in zip(keys, loaded[0], strict=True)]
        points = [attention.start(self.batch).at([attention.key], key) for key in keys]
        scores, logits = across_team(b, self.team, self.thread, [(Op.ADD, x) for x in parts]), []
        for place, point, score in zip(places, points, scores, strict=True):
            point.give(self.scores, score)
            is_real = b.holds((attention.key.extent - 1 - place,))
            logits.append(b.select(is_real, point.value(attention.weights[0]), -math.inf))
        peak = self.greatest([*logits, *([before.peak] if before else ())])
        weights = factors = [self.relative(x, peak) for x in logits]
        for factor in attention.factor:
            factors = [x * point.value(factor) for x, point in zip(weights, points, strict=True)]
        rows, totals = [self.values.floats(*x) for x in zip(keys, loaded[1], strict=True)], list(weights)
        if before:
            fade = self.relative(before.peak, peak)
            factors, rows, totals = [fade, *factors], [before.sums, *rows], [fade * before.total, *totals]
        return _Softmax(peak, reduce(ir.Reg.__add__, totals), [_dot(b, factors, x) for x in zip(*rows, strict=True)])

    def greatest(self, values: Sequence[ir.Reg]) -> ir.Reg:
        return reduce(lambda x, y: compute(self.b, Op.MAX, (x, y), float32), values)

    def relative(self, logit: ir.Reg, peak: ir.Reg) -> ir.Reg:
        """The weight of a logit. A team may have seen nothing yet."""
        return self.attention.exp(self.b, logit - self.b.select(self.b.op(Op.EQ, peak, -math.inf), 0, peak))

    def across_warp(self, own: _Softmax) -> _Softmax:
        b, peak = self.b, own.peak
        distances = [1 << bit for bit in range(self.team.size.bit_length() - 1, b.target.warp.bit_length() - 1)]
        for distance in distances:
            peak = self.greatest([peak, exchanged(b, peak, distance)])
        values = [x * self.relative(own.peak, peak) for x in (own.total, *own.sums)]
        for distance in distances:
            values = [x + exchanged(b, x, distance) for x in values]
        return _Softmax(peak, values[0], values[1:])

    def finish(self, own: _Softmax) -> None:
        """Combine the teams of each warp, then the warps, and then the blocks."""
        b, attention, threads = self.b, self.attention, self.team.threads
        together = max(b.target.warp, self.team.size)
        own = self.across_warp(own) if together > self.team.size else own
        in_block = _Partials(self, threads // together)
        with b.when(b.holds((self.team.size - 1 - self.thread % together,))):
            sums = Lanes(own.sums) if self.team.lanes > 1 else own.sums[0]
            b.store(in_block.sums, self.thread // together * self.width + self.feature, sums)
        with b.when(b.holds((-(self.thread % together),))):
            b.store(in_block.peaks, self.thread // together, own.peak)
            b.store(in_block.totals, self.thread // together, own.total)
        b.barrier()
        last = in_block if self.parts == 1 else self.gather(in_block)
        for first in range(0, index.high(attention.feature.extent), threads):
            with b.when(b.holds((attention.feature.extent - 1 - first - self.thread, -self.part))):
                column = b.guarded(first + self.thread, attention.feature.extent)
                whole, row = last.combined(column), self.batch.at([attention.row], 0)
                share = attention.give_statistics(row, whole.peak, whole.total)
                attention.finish(row.at([attention.feature], column), [whole.sums[0] * share])
                if attention.per_row and not first:
                    with b.when(b.holds((-self.thread,))):
                        row.store(attention.per_row)

    def gather(self, in_block: _Partials) -> _Partials:
        """Send the block's sums to the first of its cluster."""
        b, gathered = self.b, _Partials(self, self.parts)

        def send(array: ir.Array, place: Index, value: ir.Reg) -> None:
            text = "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, 0; st.shared::cluster.f32 [at], %1;}"
            b.ptx("send", text, b.shared_address(array) + place * 4, value)

        for first in range(0, self.width, self.team.threads):
            with b.when(b.holds((self.width - 1 - first - self.thread,))):
                column = b.guarded(first + self.thread, self.width)
                own = in_block.combined(column)
                send(gathered.sums, self.part * self.width + column, own.sums[0])
                with b.when(b.holds((-column,))):
                    send(gathered.peaks, self.part, own.peak)
                    send(gathered.totals, self.part, own.total)
        _sync_cluster(b)
        return gathered


class _Partials:
    """The `_Softmax` of each of several groups of threads, in shared memory."""

    def __init__(self, head: _Head, groups: int) -> None:
        self.head, self.groups = head, groups
        self.peaks, self.totals = (head.b.array(name, float32, "shared", groups) for name in ("peaks", "totals"))
        self.sums = head.b.array("sums", float32, "shared", groups * head.width)

    def combined(self, column: Index) -> _Softmax:
        head, b, groups = self.head, self.head.b, range(self.groups)
        peaks, totals = ([b.load(array, n) for n in groups] for array in (self.peaks, self.totals))
        peak = head.greatest(peaks)
        fades = [head.relative(x, peak) for x in peaks]
        sums = [b.load(self.sums, n * head.width + column) for n in groups]
        return _Softmax(peak, _dot(b, fades, totals), [_dot(b, fades, sums)])


def _flat(softmax: _Softmax) -> list[ir.Reg]:
    return [softmax.peak, softmax.total, *softmax.sums]


def _dot(b: Writer, left: Sequence[ir.Reg], right: Sequence[ir.Reg]) -> ir.Reg:
    total = left[0] * right[0]
    for x, y in zip(left[1:], right[1:], strict=True):
        total = b.op(Op.FMA, x, y, total)
    return total


def _sync_cluster(b: Writer) -> None:
    b.ptx("sync_cluster", "barrier.cluster.arrive; barrier.cluster.wait;")
