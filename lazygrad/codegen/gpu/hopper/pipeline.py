"""How a block's warpgroups hand stages of shared memory to each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP

GROUP = 4 * MMA_WARP  # threads of a warpgroup
THREADS = 3 * GROUP
REGISTERS = 512  # of a thread of each warpgroup together


class Barriers:
    """For each stage in shared memory, one barrier says that it is full, and one that it is free again."""

    def __init__(self, b: Writer, name: str, stages: int) -> None:
        self.b, self.name, self.stages = b, name, stages

    def open(self, fillers: int, readers: int) -> None:
        """Each count is of the arrivals that complete a barrier. This follows all rings, which need more alignment."""
        b = self.b
        self._barriers = b.shared_address(b.array(f"{self.name}_barriers", dtypes.int64, "shared", 2 * self.stages))
        with b.when(b.thread < 1), b.loop("stage", self.stages, unrolled=True) as stage:
            b.ptx("init_barrier", "mbarrier.init.shared::cta.b64 [%0], %1;", self.full(stage), fillers)
            b.ptx("init_barrier", "mbarrier.init.shared::cta.b64 [%0], %1;", self.free(stage), readers)

    def full(self, turn: Index) -> Index:
        return self._barriers + turn % self.stages * 16

    def free(self, turn: Index) -> Index:
        return self.full(turn) + 8

    def wait(self, barrier: Index, phase: Index) -> None:
        text = "{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}"
        self.b.ptx("wait", text, barrier, phase % 2)


class Ring(Barriers):
    """Stages that are used in turn."""

    def __init__(self, b: Writer, name: str, stages: int, stage_bytes: int) -> None:
        super().__init__(b, name, stages)
        self.stage_bytes = stage_bytes
        self.start = b.shared_address(b.array(name, dtypes.uint8, "shared", stages * stage_bytes, alignment=1024))

    def stage(self, turn: Index) -> Index:
        return self.start + turn % self.stages * self.stage_bytes

    def wait_until_free(self, turn: Index) -> None:
        self.wait(self.free(turn), turn // self.stages + 1)

    def wait_until_full(self, turn: Index) -> None:
        self.wait(self.full(turn), turn // self.stages)

    def expect(self, turn: Index, nbytes: int) -> None:
        """Arrive as the filler that has asked the copy engine for so many bytes."""
        self.b.ptx("expect_bytes", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", self.full(turn), nbytes)

    def arrive(self, turn: Index) -> None:
        self.b.ptx("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0];", self.full(turn))

    def release(self, turn: Index, member: Index) -> None:
        """A reader is a warp or a warpgroup. In a cluster it tells every block, since each fills a share."""
        b = self.b
        with b.when(b.holds((b.cluster - 1 - member,))):
            if b.cluster == 1:
                b.ptx("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0];", self.free(turn))
            else:
                text = "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; "
                text += "mbarrier.arrive.shared::cluster.b64 _, [at];}"
                b.ptx("arrive_in", text, self.free(turn), member)


class Role(NamedTuple):
    """The work of some warpgroups, which is given the number of a thread among them."""

    groups: int
    registers: int  # of a thread
    work: Callable[[Index], None]


def specialize(
    b: Writer,
    thread: Index,
    registers: int,
    produce: Callable[[Index], None],
    consume: Callable[[Index, Index], None],
    others: Sequence[Role] = (),
    producers: int = 1,
) -> None:
    """The producer keeps so many registers, and is given its thread. A consumer is given its number too.

    The consumers are all the block's warpgroups that have no other role, and share the registers that are left.
    """
    b.resident = 1
    b.ptx("publish_barriers", "fence.mbarrier_init.release.cluster;")
    b.ptx("show_to_async_units", "fence.proxy.async.shared::cta;")
    if b.cluster > 1:
        b.ptx("sync_cluster", "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
    else:
        b.barrier()
    group, groups = b.here(ir.UNIFORM, b.index(thread // GROUP)), b.launch_size[1] // GROUP
    at_launch, roles = REGISTERS // groups // 8 * 8, [Role(producers, registers, produce), *others]

    def keep(count: int) -> None:
        if count < at_launch:
            b.ptx("give_up_registers", f"setmaxnreg.dec.sync.aligned.u32 {count};")
        elif count > at_launch:
            b.ptx("take_registers", f"setmaxnreg.inc.sync.aligned.u32 {count};")

    def assign(first: int, spare: int, roles: Sequence[Role]) -> None:
        """Registers move between warpgroups only if each role is one branch of a single chain of `if`s."""
        if not roles:
            keep(spare // (groups - first) // 8 * 8)
            return consume(b.name(b.here(ir.READ, group) - first, groups - first), thread % GROUP)
        role = roles[0]
        for has_role in b.branches(group < first + role.groups):
            if has_role:
                keep(role.registers)
                role.work((thread - first * GROUP) % (GROUP * role.groups))
            else:
                assign(first + role.groups, spare - role.groups * role.registers, roles[1:])

    assign(0, at_launch * groups, roles)


def wait_for_turn(b: Writer, consumer: Index, conditions: Sequence[Index] = ()) -> None:
    """The two consumers take turns at the tensor cores, by a named barrier for each."""
    with b.when(b.holds(tuple(conditions))):
        b.ptx("wait_for_turn", f"bar.sync %0, {2 * GROUP};", 1 + consumer)


def pass_turn(b: Writer, consumer: Index, conditions: Sequence[Index] = ()) -> None:
    with b.when(b.holds(tuple(conditions))):
        b.ptx("pass_turn", f"bar.arrive %0, {2 * GROUP};", 2 - consumer)
