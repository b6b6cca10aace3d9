"""Runs one call again and again on its own results. It is one plan, and the number of turns is given at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.engine import checks, recorder
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.plans.key import FixedCalls, PlanKey, StepStructure
from lazygrad.engine.signature import Signature
from lazygrad.engine.sites import Site
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.process import interrupt
from lazygrad.settings import settings


def can_repeat(device: str) -> bool:
    """Not while something keeps the calls that are recorded, as a trace or a checkpoint does."""
    tape = recorder.thread.tape
    return not (
        tape.trace is not None or tape.notebooks or tape.before_flush or settings.eager or device == recorder.META
    )


def repeat(signature: Signature, operands: Sequence[Lazy], turns: int, site: Site | None) -> list[Lazy]:
    """The results of the last turn. Each turn's results take the place of the first operands in the next.

    Those operands are overwritten, so nothing else may refer to them or to their buffers.
    """
    recorder.flush(operands, riders=False)
    carried, device = len(signature.specs), open_device(signature.device)
    steps: list[StepStructure] = [(signature.structure, tuple([~n for n in range(len(operands))]))]
    steps += [(n, (0,)) for n in range(carried)]
    donated = tuple([n < carried for n in range(len(operands))])
    work = FixedCalls(PlanKey.of(tuple(steps), tuple(range(1, carried + 1)), donated), (signature,), ())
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
    results = list(map(Lazy.holding, signature.specs, buffers))
    for x in results:
        x.checks = checks.inherited(operands)
    return results
