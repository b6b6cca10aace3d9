"""Keeps a GPU busy while Python records, in a loop that reads its loss at every step.

As one plan, such a step would cost the host's time plus the GPU's. So `backward` launches the forward pass, and the
loss starts for the host at once. A read then waits for that copy, and not for the work behind it:

    host    record forward │ record backward and update │ read │ record forward │ ...
    GPU                    │ forward, copy the loss     │ backward and update   │ forward ...

The next step may begin by asking whether a mask is all ones. That would wait for the update, so the CPU answers it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import chain, islice

import numpy as np

from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import walking
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.structure import OpStructure
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph.ops import VIEWS, Op
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.process import is_lost
from lazygrad.schedule.rewrites import chunks

# A forward pass is worth a plan of its own from about half a millisecond, which is this much in results.
MIN_FORWARD_BYTES = 256 << 20
CALL_BYTES = 2 << 20  # what a call counts for, beside its result
HEAVY_WEIGHT = 4  # of a product's result, which takes longer to compute than to store
HYSTERESIS = 4  # a shorter batch is split like the one before it, or it would need other plans
MAX_DOWNLOADS = 16  # beside the flags
MAX_LOSS_BYTES = 64  # of a value that the program is likely to read
MAX_CPU_VALUES, MAX_CPU_BYTES = 32, 4 << 20  # of a read that the CPU answers. The bytes are those of each value.

_EXACT_ON_FLOATS = VIEWS | {Op.INPUT, Op.CONST, Op.CAST, Op.WHERE, Op.ABS, Op.NEG}


def runs_beside_host(device: str) -> bool:
    return device not in ("cpu", recorder.META) and not is_lost(device) and open_device(device).target.runs_threads


def launch_forward(losses: Sequence[Lazy]) -> None:
    """Launch the forward pass at the start of a backward pass, if each of the last two steps read a value.

    Two plans fuse less than one, so a loop that reads only now and then keeps every step whole.
    """
    tape = recorder.thread.tape
    if tape.trace is not None or not losses or not runs_beside_host(device := losses[0].spec.device):
        return
    keeps_reading = tape.has_read and tape.had_read
    tape.had_read, tape.has_read, tape.is_ahead = tape.has_read, False, False
    # One plan needs less memory, and keeps every rank's collectives beside the same kernels.
    stays_whole = not keeps_reading or tape.effect_token is not None or open_device(device).offloader is not None
    # The first step only guesses that the loop reads. That is not worth logits that one plan would never have whole.
    stays_whole = stays_whole or (tape.was_split is None and _has_huge_product(tape))
    least = MIN_FORWARD_BYTES // (HYSTERESIS if tape.was_split else 1)
    tape.was_split = not stays_whole and losses[0].buffer is None and _is_long(tape, least)
    if not tape.was_split:
        return
    recent, new_bytes, tape.expects_backward = tape.recent, tape.new_bytes, True
    waiting = checks.oldest_first(checks.inherited(losses))  # a read of the loss asks for their flags first
    flags = [x.flag for x in waiting if x.flag is not None]
    recorder.flush([*losses, *flags])
    tape.new_bytes, tape.expects_backward = new_bytes, False  # the activations are no growth, since they will soon go
    with recorder.lock:  # or another thread could offload them meanwhile
        newest = chain(flags, (reference() for reference in reversed(recent)))
        stored = (x for x in newest if x is not None and x.buffer is not None and x.host is None)
        small = (x for x in stored if 0 < x.spec.nbytes <= MAX_LOSS_BYTES and x.spec.device == device)
        for x in islice(small, MAX_DOWNLOADS + len(flags)):
            if x.buffer is not None and x.buffer.saved is None:
                x.host = open_device(device).start_download(x.buffer, x.spec.nbytes)
    tape.is_ahead = True


@walking
def _is_long(tape: recorder.Tape, least: int) -> bool:
    """Whether the pending work counts for that many bytes."""
    total = 0
    for reference in reversed(tape.recent):
        if (x := reference()) is not None and x.buffer is None and not (x.is_call and x.traced_op.structure.is_free):
            is_heavy = x.is_call and x.traced_op.structure.is_heavy
            total += CALL_BYTES + x.spec.nbytes * (HEAVY_WEIGHT if is_heavy else 1)
            if total >= least:
                return True
    return False


@walking
def _has_huge_product(tape: recorder.Tape) -> bool:
    calls = (x for reference in tape.recent if (x := reference()) is not None and x.buffer is None and x.is_call)
    return any(x.traced_op.structure.is_heavy and x.spec.nbytes >= chunks.MIN_BYTES for x in calls)


def read_on_cpu(value: Lazy) -> np.ndarray | None:
    """The integers or bools of a GPU's pending value, if they follow exactly from what the host has in a few calls."""
    if value.buffer is not None or value.spec.dtype.is_inexact or not runs_beside_host(value.spec.device):
        return None
    if (result := _copied_to_cpu(value)) is None:
        return None
    recorder.compute([result], extra_outputs=False)
    recorder.thread.tape.has_read = True
    return recorder.fetch(result)


@walking
def _copied_to_cpu(value: Lazy) -> Lazy | None:
    """The same calls on the CPU, unless some of them need the GPU."""
    if (reached := _known_to_host(value)) is None:
        return None
    arrays = {x: x.host if isinstance(x.host, np.ndarray) else recorder.fetch(x) for x in reached if x.buffer}
    copies = {x: recorder.upload(array, x.spec.dtype, "cpu") for x, array in arrays.items()}
    for x in (x for x in reached if x.buffer is None):
        (copies[x],) = recorder.record(_on_cpu(x.traced_op), tuple([copies[y] for y in x.inputs]), x.numbers, x.site)
    return copies[value]


def _known_to_host(value: Lazy) -> list[Lazy] | None:
    """All that the value follows from, oldest first, unless some of it needs the GPU."""
    reached = [value]
    for x in reached:  # which grows
        is_known = x.is_call and _is_exact(x.traced_op.structure) if x.buffer is None else x.host is not None
        if not is_known or x.spec.nbytes > MAX_CPU_BYTES or len(reached) > MAX_CPU_VALUES:
            return None
        reached += [y for y in dict.fromkeys(x.inputs) if y not in reached]
    return sorted(reached, key=lambda x: x.serial)


@functools.lru_cache(maxsize=1024)
def _is_exact(structure: OpStructure) -> bool:
    """Whether every device gives the same bits. Floats may be moved and compared, but not computed or truncated."""
    nodes = structure.nodes
    return not (structure.is_effect or structure.is_heavy or structure.ops & {Op.SCATTER, Op.BITCAST}) and all(
        x.op in _EXACT_ON_FLOATS
        if x.dtype.is_inexact
        else x.op is not Op.CAST or x.dtype.rank == 0 or not nodes[x.operands[0]].dtype.is_inexact
        for x in nodes
    )


@derived
def _on_cpu(traced_op: TracedOp) -> TracedOp:
    return TracedOp(traced_op.name, traced_op.graph, "cpu", traced_op.changing, True)
