"""Runs work on the reference interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazygrad.engine.work import Work
from lazygrad.graph.interpret import interpret
from lazygrad.runtime.device import Device
from lazygrad.runtime.memory import Buffer


class PlanCache:
    def run(self, work: Work, device: Device) -> list[Buffer]:
        values: dict[Any, Any] = {}
        for x in work.leaves:
            values[x] = np.empty(x.spec.shape, x.spec.dtype.numpy)
            if x.buffer is not None and x.spec.nbytes:
                device.download(x.buffer, values[x])
        for x in work.calls:
            inputs = [values[y] for y in x.inputs]
            if x.is_call:
                x.action.body.verify()
                results = interpret(x.action.body, [*inputs, *x.numbers])
                assert [r.shape for r in results] == [s.shape for s in x.action.specs], x.action.name
                values[x] = results[0] if x.action.single else results
            else:
                values[x] = inputs[0][x.action]
        return [device.upload(np.array(values[x], order="C")) for x in work.outputs]
