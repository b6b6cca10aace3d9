"""A level is one running transform. `mode.levels` is the stack of them, and every call passes down through it.

A level takes its own part off the operands, makes one or more calls with the levels below it, and puts its part on the
results. That part hangs on the *value* in a tensor's storage, so views, writes and saved tensors need no rules:

| Level     | What it adds to a value                 | The calls below                          |
|-----------|-----------------------------------------|------------------------------------------|
| `Batch`   | a tensor of all items, in its place     | the batched operation                    |
| `Forward` | a tangent, in a table                   | the call, and then its tangent operation |
| `Reverse` | the history from outside, in a table    | the call                                 |
| `Linear`  | its place in a record of calls          | the call                                 |
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.core.gradients.history import apply
from lazygrad.core.layout.geometry import Strides
from lazygrad.core.layout.unknown import forget_strides
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import is_batched, restore, running
from lazygrad.core.sharing.saved_values import pass_original_on
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.transforms import opaque, ties, writing
from lazygrad.transforms.opaque import Opaque, Outputs
from lazygrad.transforms.proxy import Proxy


class Level:
    is_open = False
    has_items = False
    has_tangents = False
    keeps_derivatives = True
    runs_one_function = True  # unlike a `dual_level`, in which any part of a program may run
    unchecked: tuple[Proxy, ...] = ()  # its large inputs in shared memory
    # For storages whose batch is not the outermost axis: its stride, and then those of an item.
    interleaved: Mapping[Storage, Strides] = MappingProxyType({})

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        was_open, self.is_open, before = self.is_open, True, vars(mode).get("levels")
        mode.levels = (*mode.levels, self)
        try:
            yield
        finally:
            self.is_open = was_open
            restore(before)

    def check_inputs(self) -> None:
        """Raise if an array has changed an input behind its `Proxy`. Call it once the function has returned."""
        proxies, self.unchecked = self.unchecked, ()
        for proxy in proxies:
            proxy.check_current()

    def check_read(self, x: Tensor) -> None:
        """As `check_inputs`, for the elements that a call is about to read, since the function may undo the change."""
        if isinstance(x._storage, Proxy) and any(level.unchecked for level in mode.levels):
            x._storage.check_read(x)

    # What each kind of level defines. It is off the stack while `call` runs.

    def owns(self, value: Any) -> bool:
        """Whether the value has a part of this level."""
        raise NotImplementedError

    def holds_back(self, storage: Storage) -> bool:
        """Whether it must not be shared now, since the new value that each read then makes would lose a derivative."""
        return self.keeps_derivatives and storage.shared is None and self.owns(storage.value)

    def array_of(self, x: Tensor) -> np.ndarray:
        """What `numpy` gives for a tensor whose storage this level holds back."""
        raise RuntimeError(
            "Cannot access data pointer of a tensor that nested func transforms differentiate. Use tolist(), or "
            "np.array(x.detach()) for a copy."
        )

    def lowered(self, x: Tensor) -> Tensor:
        """A new tensor for the levels below, from one whose value this level owns."""
        raise NotImplementedError

    def raised(self, x: Tensor) -> Tensor:
        """A tensor with the values of one that `lowered` gave."""
        return x

    def parts(self, x: Tensor) -> list[Tensor]:
        """The tensors that `x` consists of for the levels below, such as its values and its tangent."""
        return [self.lowered(x) if self.owns(x._value()) else x]

    def call(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        raise NotImplementedError

    def call_opaque(self, operation: Opaque, given: Sequence[Any], lowered: Sequence[Any]) -> tuple[Outputs, Outputs]:
        """The outputs as the levels below gave them, and as this level does. It owns some of the arguments."""
        raise NotImplementedError

    def below(self) -> contextlib.AbstractContextManager[None]:
        """A block whose calls skip this level, which is the innermost."""
        return running(mode.levels[:-1])

    def drew(self, key: int) -> None:
        """Called with the key of each call that draws random numbers."""

    def lay_out_like(self, model: Tensor, x: Tensor) -> None:
        """Called for a new tensor `x` that is to keep the order of `model`'s axes, as from `zeros_like`."""

    def hide_layout(self, operands: Sequence[Tensor], y: Tensor, is_guess: bool = False) -> Tensor:
        """The result of an operation on those, with an item for each that they have, and unknown strides if so.

        With `is_guess`, PyTorch's may lack those items.
        """
        if any(y._storage is x._storage for x in operands):
            return y
        before = writing.batches_of(y)
        for x in operands:
            y = writing.batched_like(x, y)
        for level in writing.batches_of(y) - before if is_guess else ():
            level.has_guessed_items = True
        return forget_strides(y) if is_batched(y) else y

    def keep_gaps(self, model: Tensor, x: Tensor) -> None:
        """Called for a new tensor `x` that an inner level uses in place of `model`, and that needs its strides."""

    def check_reshaping(self, x: Tensor) -> None:
        """Called before an in-place view, such as `t_`, changes the shape or the strides of `x`."""

    def written(self, owner: Tensor) -> None:
        """Called after each write, if this level has tangents. It is the innermost level meanwhile."""

    # The core and the operations call these on the innermost level.

    def apply(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        if ties.is_tie(traced_op):
            ties.check_taken_again(*tensors)
        for x in tensors:
            if x._chain or isinstance(x._storage, Proxy):
                x._value()  # a stale view or input is taken again, which needs every level
                if traced_op.static is None and isinstance(x._storage, Proxy):  # a view reads nothing
                    self.check_read(x)
        before = vars(mode).get("levels")
        mode.levels = mode.levels[:-1]  # as `below` does, in a third of the time
        try:
            return self.call(traced_op, tensors, numbers, site)
        finally:
            restore(before)

    def apply_opaque(self, operation: Opaque, arguments: Sequence[Any]) -> Outputs:
        owned = [i for i, x in enumerate(arguments) if isinstance(x, TensorBase) and self.owns(x._value())]
        for i in owned:
            self.check_read(arguments[i])
        if not owned:
            with self.below():
                return operation.run(arguments)
        lowered = [pass_original_on(x, self.lowered(x)) if i in owned else x for i, x in enumerate(arguments)]
        versions = [lowered[i]._storage.version for i in owned]
        plain, outputs = self.call_opaque(operation, arguments, lowered)
        for i, version in zip(owned, versions, strict=True):
            if lowered[i]._storage.version != version:  # the operation has written to it
                places = [place for place, y in enumerate(plain) if y is lowered[i]]
                if places:
                    assign(arguments[i], outputs[places[0]])
                else:
                    assign(arguments[i].detach(), self.raised(lowered[i]).detach())
                outputs = tuple(arguments[i] if place in places else y for place, y in enumerate(outputs))
        return outputs

    def finish_write(self, owner: Tensor) -> None:
        levels = mode.levels
        for depth, level in enumerate(levels, 1):
            if level.has_tangents:
                with running(levels[:depth]):
                    level.written(owner)

    def update(self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...]) -> list[Lazy]:
        with ModeSwitch(False):
            return [x._value() for x in apply(traced_op, tensors, numbers)]

    batched_like = staticmethod(writing.batched_like)
    is_differentiated = staticmethod(writing.is_differentiated)
    detach = staticmethod(writing.detached)
    hides_write = staticmethod(writing.hides_write)
    overwriting = staticmethod(writing.overwriting)
    prepare_write = staticmethod(writing.prepared)
    move = staticmethod(opaque.moved)
    with_rule = staticmethod(opaque.ruled)
