"""Step counts, which PyTorch keeps on the CPU while the update runs on a GPU.

The update counts in a tensor on its own device, so a step moves nothing. The tensor in the optimizer's state stands for
that one: reading it downloads the count, and writing to it uploads one.
"""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.core.aliasing.views import share
from lazygrad.core.base import Storage, value_slot, wrap
from lazygrad.core.conversion import move
from lazygrad.core.tracer import current_tracer
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.recorder import thread, zeros
from lazygrad.tensors.tensor import Tensor


@dataclass(slots=True)
class _Link:
    counter: Tensor  # on the device of the update
    spec: Spec  # of the tensor in the state
    stamp: tuple[int, int] | None = None  # at the last download: the serial of the counter's value, and its version


class _Remote(Storage):
    """A storage whose value is on another device. Its `owner` is a `_Link`."""

    __slots__ = ()
    yields_to_sharing = is_indirect = True

    @property
    def spec(self) -> Spec:
        return self.owner.spec

    @property
    def value(self) -> Lazy:
        link = self.owner
        if link.stamp != (stamp := (link.counter._value().serial, link.counter._storage.version)):
            value_slot.__set__(self, move(link.counter, link.spec.device)._value())
            link.stamp = stamp
        return value_slot.__get__(self)

    @value.setter
    def value(self, new: Lazy) -> None:
        counter = self.owner.counter
        counter._storage.value = move(wrap(new), counter._spec.device)._value()


def _link(shown: Tensor, counter: Tensor) -> None:
    if shown._chain or type(shown._storage) is not Storage:
        share(shown, wrap(shown._value()))
    storage = shown._storage
    storage.__class__, storage.owner = _Remote, _Link(counter, shown._spec)
    storage.is_state = counter._storage.is_state = True


def on_cpu(counter: Tensor) -> Tensor:
    """A tensor on the CPU that stands for a new counter."""
    with current_tracer().suspended():
        _link(shown := wrap(zeros(Spec.of((), counter.dtype, "cpu"))), counter)
    return shown


def behind(x: Tensor) -> Tensor:
    """The counter for which `x` stands, or else `x`. It looks past `jit`, which would take `x` as an input."""
    storage = x._instance_dict.get("_storage")
    return storage.owner.counter if type(storage) is _Remote else x


def counters(counts: list[Tensor], device: str, borrowed: dict[int, tuple[Tensor, Tensor]]) -> list[Tensor]:
    """For each count, the tensor on that device which holds it from now on.

    A count that an array or a process shares must stay in that memory. It goes into `borrowed` with its copy, which the
    caller writes back after the update.
    """
    found, tracer, tape = [*map(behind, counts)], current_tracer(), thread.tape
    for place, x in enumerate(found):
        if x._instance_dict["_spec"].device != device:  # as one from a file is
            with tracer.suspended():
                trace, tape.trace = tape.trace, None  # no replay repeats this move
                try:
                    found[place] = wrap(move(x, device)._value())
                    if x._storage.shared is None:
                        _link(counts[place], found[place])
                    else:
                        borrowed[id(x)] = x, found[place]
                finally:
                    tape.trace = trace
    if borrowed:
        tracer.give_up("an array or a process shares an optimizer's step count")
    if tracer.is_listening:
        storages = [x._instance_dict["_storage"] for x, y in zip(counts, found, strict=True) if x is not y]
        if storages:  # `numpy` gives a storage another class
            tracer.guard(lambda: {*map(type, storages)} == {_Remote}, True)
    return found
