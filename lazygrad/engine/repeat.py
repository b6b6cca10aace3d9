"""Runs one call again and again on its own results. It is one plan, and the number of turns is given at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.engine import recorder
from lazygrad.engine.plans.key import FixedCalls, PlanKey, Step, StepStructure
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.process import interrupt
from lazygrad.settings import settings


def can_repeat(device: str) -> bool:
    """Not while something keeps the calls that are recorded, as a trace or a checkpoint does."""
    tape = recorder.thread.tape
    return not (
        tape.trace is not None or tape.remat_recorders or tape.before_flush or settings.eager or device == recorder.META
    )


def repeat(traced_op: TracedOp, operands: Sequence[Lazy], turns: int, site: Site | None) -> list[Lazy]:
    """The results of the last turn. Each turn's results take the place of the first operands in the next.

    Those operands are overwritten, so nothing else may refer to them or to their buffers.
    """
    recorder.flush(operands, extra_outputs=False)
    carried, device = len(traced_op.specs), open_device(traced_op.device)
    steps: list[StepStructure] = [Step(traced_op.structure, tuple([~n for n in range(len(operands))]))]
    steps += [Step(n, (0,)) for n in range(carried)]
    donated = tuple([n < carried for n in range(len(operands))])
    work = FixedCalls(PlanKey.of(tuple(steps), tuple(range(1, carried + 1)), donated), (traced_op,), ())
    provenance = Provenance.of(work, [site] + [None] * carried, ()) if watchers else None
    buffers: list[Any] = [x.buffer for x in operands]
    while turns:
        try:
            with recorder.lock:
                interrupt.hold(may_raise=True)
                bound = recorder.plans.find(work, device)
                while turns:
                    buffers[:carried] = bound.run(buffers, [], None, provenance)
                    turns -= 1
                    if interrupt.held:
                        break
        finally:
            interrupt.resume()  # without the lock, as after a flush
    results = list(map(Lazy.holding, traced_op.specs, buffers))
    for x in results:
        x.checks = checks.inherited(operands)
    return results
