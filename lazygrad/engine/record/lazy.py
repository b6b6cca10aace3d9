"""The recorded program: one node for each public call, until a buffer takes its place."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import getweakrefcount, ref

from lazygrad.engine.record.checks import Checks
from lazygrad.engine.record.permutation import Permutation
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.runtime.memory import Buffer

if TYPE_CHECKING:
    import numpy as np

    from lazygrad.engine.record.known import Extremes
    from lazygrad.runtime.device import Download

_serials = itertools.count()
_stored_on_gpus: set[ref[Lazy]] = set()
_forget = _stored_on_gpus.discard  # a native callback, for the reason in `weak.py`


class Lazy:
    """An immutable value, and a node of the recorded program. It is one of three things:

    - A pending call. Its `action` is its `traced_op`, and its `inputs` are its operands.
    - One result of a pending call that has several. Its `action` is its `position`, and its one input is the call.
    - A stored value. It has a `buffer`, and neither an action nor inputs.
    """

    __slots__ = (
        *("spec", "action", "inputs", "numbers", "buffer", "serial", "results"),
        *("deferred", "site", "checks", "host", "extremes", "__weakref__"),
    )

    spec: Spec
    action: TracedOp | int | None
    traced_op: TracedOp  # the typed name of `action`, for a call
    position: int  # and for a result
    inputs: tuple[Lazy, ...]
    numbers: tuple[Number, ...]  # the call's operands that are Python numbers
    buffer: Buffer | None
    serial: int  # increases in the order of recording
    results: Sequence[ref[Lazy]]  # of a call that has several
    deferred: bool  # whether a plan has computed it without storing it
    site: Site | None  # where the program made the call. Only a call has this attribute.
    checks: Checks  # the deferred checks that it depends on
    host: np.ndarray | Download | None  # the host's copy of a small value on a GPU, or one that is on its way
    extremes: Extremes | None  # limits of its elements, once a check has asked for them

    @staticmethod
    def holding(spec: Spec, buffer: Buffer) -> Lazy:
        """A stored value."""
        value = pending(spec, None, (), ())
        value.buffer = buffer
        if spec.device != "cpu":
            _stored_on_gpus.add(ref(value, _forget))
        return value

    @property
    def is_call(self) -> bool:
        return isinstance(self.action, TracedOp)

    @property
    def is_result(self) -> bool:
        return type(self.action) is int


Lazy.traced_op = Lazy.position = vars(Lazy)["action"]  # one slot, so the names cost recording nothing


def pending(spec: Spec, action: TracedOp | int | None, inputs: tuple[Lazy, ...], numbers: tuple[Number, ...]) -> Lazy:
    """A new value with no buffer. It is not `__init__`, which Python calls much more slowly than a function."""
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


def reserve_serials(count: int) -> range:
    """Serials for values that will be made later, and are to stand here in the order of recording."""
    last = next(itertools.islice(_serials, count - 1, None))
    return range(last + 1 - count, last + 1)


def stored_on(device: str) -> list[Lazy]:
    """The living values that have a buffer on a GPU, oldest first."""
    values = [x for reference in _stored_on_gpus.copy() if (x := reference()) is not None and x.spec.device == device]
    return sorted(values, key=lambda x: x.serial)


def has_weak_references(values: Sequence[Lazy]) -> bool:
    """Whether anything outside this module refers weakly to one of some stored values, all on one device."""
    return max(map(getweakrefcount, values)) > (values[0].spec.device != "cpu")


def materialize(values: Sequence[Lazy], buffers: Sequence[Buffer], views: Mapping[int, Permutation]) -> None:
    """Give values their buffers, in place of the calls that computed them.

    A buffer is always row-major. So a value whose axes lie in another order, by `views`, becomes a view of one.
    A value that is stored already has been donated to its own update, and starts again as a new one.
    """
    try:
        for position, value in enumerate(values):
            if value.buffer is not None:
                value.buffer, value.serial = buffers[position], next(_serials)
                value.host = value.extremes = None
                continue
            if position in views:
                spec, back = views[position]
                value.action, value.inputs = back, (Lazy.holding(spec, buffers[position]),)
                value.numbers, value.site = (), None
                continue
            if value.spec.device != "cpu":
                _stored_on_gpus.add(ref(value, _forget))
            value.buffer, value.action = buffers[position], None
            value.inputs = value.numbers = ()
    except BaseException:  # from a signal. The results of one call are stored together or not at all.
        materialize(values, buffers, views)
        raise
