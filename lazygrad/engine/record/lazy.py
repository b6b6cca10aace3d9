"""The recorded program: one node for each public call, until a buffer takes its place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import ref

from lazygrad.engine.record.checks import Checks
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.runtime.memory import Buffer

_serials = itertools.count()


class Lazy:
    """An immutable value: a pending call, one result of a pending call that has several, or a buffer.

    A result has the call as its input, and its position as its `action`.
    """

    __slots__ = (
        "spec",
        "action",
        "inputs",
        "numbers",
        "buffer",
        "serial",
        "results",
        "deferred",
        "site",
        "checks",
        "host",
        "extremes",
        "__weakref__",
    )

    spec: Spec
    action: Any
    inputs: tuple[Lazy, ...]
    numbers: tuple[Number, ...]
    buffer: Buffer | None
    serial: int
    results: Sequence[ref[Lazy]]  # of a call that has several
    deferred: bool  # a plan has computed it without storing it
    site: Site | None  # only a call has this attribute
    checks: Checks  # the deferred checks that it depends on
    host: Any  # a copy of a small array that was sent to a GPU, or a `Download` from there
    extremes: Any  # of its elements, once a check has asked for them

    @staticmethod
    def holding(spec: Spec, buffer: Buffer) -> Lazy:
        value = pending(spec, None, (), ())
        value.buffer = buffer
        return value

    @property
    def is_call(self) -> bool:
        return isinstance(self.action, TracedOp)


def pending(spec: Spec, action: Any, inputs: tuple[Lazy, ...], numbers: tuple[Number, ...]) -> Lazy:
    """Python calls a function much faster than it calls `__init__`, and this runs for every result."""
    value = Lazy()
    value.spec = spec
    value.action = action
    value.inputs = inputs
    value.numbers = numbers
    value.buffer = value.checks = value.host = value.extremes = None
    value.serial = next(_serials)
    value.results = ()
    value.deferred = False
    return value


def next_serial() -> int:
    """Greater than the serial of every value so far, and less than that of any later one."""
    return next(_serials)


def materialize(values: Sequence[Lazy], buffers: Sequence[Buffer]) -> None:
    """Give values their buffers, in place of the calls that computed them."""
    try:
        for position, value in enumerate(values):
            value.buffer, value.action = buffers[position], None
            value.inputs = value.numbers = ()
    except BaseException:  # from a signal. The results of one call are stored together or not at all.
        materialize(values, buffers)
        raise
