"""The tensors from outside that a checkpointed function reads, such as its parameters or a mask in its closure.

PyTorch runs the function again, and so reads what they hold by then. A recomputation here starts from their old values,
and must raise if the two differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.core.base import Storage, Tensor, TensorBase, wrap
from lazygrad.core.gradients.history import Node, was_shared_since
from lazygrad.core.physical import suspended
from lazygrad.core.sharing.saved_values import Original, has_changed, is_racing, modified_error, original_of, originals
from lazygrad.core.sharing.shared_storage import SharedStorage
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.memory.remat import Region, RematCall, RematNode, RematRecorder, refills
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.recorder import thread
from lazygrad.runtime.host_memory import same_bytes
from lazygrad.weak import WeakKeys

_side_effects: WeakKeys[Storage, int] = WeakKeys()  # how much checkpointed functions have added to each version


def _writes_from_outside(storage: Storage) -> int:
    return storage.version - _side_effects.get(storage, 0)


class Read(NamedTuple):
    """A tensor from outside, as the function saw it."""

    before: Tensor  # its elements then, in a storage of their own
    storage: Storage
    version: int
    chain: ViewChain
    pick: Callable[[], np.ndarray] | None = None  # where it was indexed on the host: gives those elements now
    # For state that the function itself has written to: its `_writes_from_outside`. `before` is then what it left.
    outside_writes: int | None = None

    def _has_changed(self) -> bool:
        with suspended():
            value = self.before._value()
        if self.pick is None:
            return has_changed(value, self.storage, self.chain)
        return not same_bytes(recorder.download(value), np.asarray(self.pick()))

    def check_unchanged(self, node: Node) -> None:
        """Raise if it has other elements now. A write of the same ones, or to the rest of its storage, does no harm."""
        before, storage, version = self.before, self.storage, self.version
        if storage.version == version:
            if was_shared_since(node, storage) and not (is_racing(storage) or is_tracing()) and self._has_changed():
                raise modified_error(before._value(), "a checkpointed function")
        elif self.outside_writes != _writes_from_outside(storage) and (is_tracing() or self._has_changed()):
            raise RuntimeError(
                f"a tensor of shape {tuple(before.shape)} that a checkpointed function has read has been modified by "
                f"an inplace operation: it is at version {storage.version}, and was at {version}. Let the function "
                "read a clone of it, or write after backward."
            )


# By the node through which a recomputation reads them. An entry dies with it, so what no gradient needs may change.
# Under the region itself are those that reached Python, as through `item`, and so may have decided any call.
Reads = WeakKeys[RematNode | Region, list[Read]]


class _Seen(NamedTuple):
    read: Read
    stamp: object  # the storage's, to tell whether the function writes to it afterwards
    serials: set[int]  # of the values that stood for it in calls


def _stamp(storage: Storage) -> object:
    """An object that each write replaces, even one that counts no version."""
    return storage.value if storage.shared is None else storage.shared.stamp


class OutsideReads:
    """Collects the reads of one running checkpoint. It is in `history.read_listeners` meanwhile."""

    def __init__(self, copier: RematRecorder) -> None:
        self._recorder, self._tape, self.first_node = copier, thread.tape, Node((), ())
        self._seen: dict[tuple[Storage, ViewChain | Lazy], _Seen] = {}
        self._read_results: list[RematNode] = []

    def note(self, tensors: Sequence[Tensor], values: Sequence[Lazy]) -> None:
        if thread.tape is not self._tape:
            return
        for x, value in zip(tensors, values, strict=True):
            if originals and (original := original_of(x._storage)) is not None:
                self._note(original, value.serial)
            if (storage := x._storage).shared is not None or self._is_outside(storage):
                self._note(Original.of(x, value), value.serial)

    def note_picked(self, x: Tensor, value: Lazy, pick: Callable[[], np.ndarray]) -> None:
        if thread.tape is self._tape:
            read = Read(wrap(value), x._storage, x._storage.version, x._chain, pick)
            self._seen[x._storage, value] = _Seen(read, _stamp(x._storage), {value.serial})

    def note_result_read(self, x: Tensor) -> None:
        if thread.tape is self._tape and type(value := x._value()) is Lazy:
            self.note([x], [value])
            self._read_results += self._recorder.nodes_for([value])

    def note_write(self, x: Tensor) -> None:
        if thread.tape is not self._tape:
            return
        storage, counter = x._storage, x._counts_writes
        if storage.shared is None and self._is_outside(storage):  # the write reads it under another storage
            self._note(Original(storage.value, storage, storage.version, ()), storage.value.serial)
        is_counted = counter if isinstance(counter, bool) else counter.is_checked
        if is_counted and self._tape.remat_recorders[-1] is self._recorder:
            _side_effects[storage] = _side_effects.get(storage, 0) + 1

    def _is_outside(self, storage: Storage) -> bool:
        if type(storage) is SharedStorage:
            return True
        if type(storage) is not Storage or type(value := storage.value) is not Lazy:
            return False
        if value.serial < self._recorder.region.start:
            return value not in refills  # which must not be kept alive
        return was_shared_since(self.first_node, storage) and not self._recorder.computes(value)

    def _note(self, original: Original, serial: int) -> None:
        value, storage, version, chain = original
        if (seen := self._seen.get((storage, chain))) is None:
            if not self._is_outside(storage):
                return
            if storage.shared is None:
                before, serials = _view_now(storage, value.spec, chain), {storage.value.serial}
            else:
                before, serials = wrap(value), set()
            seen = self._seen[storage, chain] = _Seen(Read(before, storage, version, chain), _stamp(storage), serials)
        seen.serials.add(serial)

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Note the leaves of the function's history, which a fused layer may read without a call of its own."""
        whole = [x for x in leaves if not x._chain and x._storage.shared is None and self._is_outside(x._storage)]
        self.note(whole, [x._storage.value for x in whole])

    def finish(self) -> Reads:
        """The reads that the recomputation repeats.

        State that the function has written to changes again in its next call, so only other writes count for that.
        Batch norm's statistics, whose updates have no version, are no part of any gradient.
        """
        reads: Reads = WeakKeys()
        behind_results = _behind(self._read_results)
        for read, stamp, serials in [*self._seen.values()]:  # to which a signal handler may add
            has_ended = type(stamp) is not Lazy and read.storage.shared is None
            nodes = self._recorder.copies_of(serials)
            if nodes and read.storage.version != read.version and read.pick is None:
                read = _as_left(read)
            elif read.storage.version != read.version or not (has_ended or _stamp(read.storage) is stamp):
                continue
            for node in nodes:
                reads.setdefault(self._recorder.region if node in behind_results else node, []).append(read)
        return reads


def _as_left(read: Read) -> Read:
    storage = read.storage
    before = _view_now(storage, read.before._spec, read.chain)
    return Read(before, storage, storage.version, read.chain, None, _writes_from_outside(storage))


def _view_now(storage: Storage, spec: Spec, chain: ViewChain) -> Tensor:
    """The present elements of a view. It is taken only when needed, since a flush stores each value that is held."""
    x = object.__new__(TensorBase.tensor_type)
    x._storage, x._spec, x._chain = storage if storage.shared is not None else Storage(storage.value), spec, chain
    if storage.shared is None:
        return x
    with suspended():
        return wrap(x._value())


def _behind(results: Iterable[RematNode]) -> set[RematNode]:
    nodes = [*(found := set(results))]
    for node in nodes:  # which grows
        new = set(node.inputs) - found if type(node) is RematCall else set()
        found |= new
        nodes += new
    return found


def distinct(reads: Reads) -> Sequence[Read]:
    return [*{id(read): read for some in reads.values() for read in some}.values()]


def drop(reads: Reads, is_dropped: Callable[[Read], bool]) -> None:
    for some in reads.values():
        some[:] = [read for read in some if not is_dropped(read)]
