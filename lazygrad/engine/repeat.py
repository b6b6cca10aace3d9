"""Runs one call again and again on its own results. It is one plan, whatever the number of iterations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import with_signals_held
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
    """Whether `repeat` may run. It records no calls, so not while a trace or a checkpoint needs to see them."""
    tape = recorder.thread.tape
    return not (
        tape.trace is not None or tape.remat_recorders or tape.before_flush or settings.eager or device == recorder.META
    )


def repeat(traced_op: TracedOp, operands: Sequence[Lazy], count: int, site: Site | None) -> list[Lazy]:
    """Run the call `count` times, and return its last results. Each run's results are the next one's first operands.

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

    def run_until_signal(left: int) -> int:
        bound = recorder.executor.plans.find(work, device)
        while left:
            buffers[:carried] = bound.run(buffers, [], None, provenance)
            left -= 1
            if interrupt.held:
                break
        return left

    while count:
        count = with_signals_held(run_until_signal, count)
    results = list(map(Lazy.holding, traced_op.specs, buffers))
    for x in results:
        x.checks = checks.inherited(operands)
    return results
