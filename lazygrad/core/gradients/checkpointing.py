"""Activation checkpoints: replaces saved values with `RematNode`s, and recomputes them in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol
from weakref import ref

from lazygrad.core.base import Edge, Storage, Tensor, mode, tracking
from lazygrad.core.gradients import outside_reads
from lazygrad.core.gradients.history import UNWATCHED, Node, Saved, check_original, read_listeners
from lazygrad.core.gradients.hooks import add_own_hook
from lazygrad.core.gradients.summaries import draws_again
from lazygrad.core.physical import physical
from lazygrad.core.sharing.saved_values import Original, original_of
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.memory.remat import Region, RematNode, RematRecorder
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.recorder import thread
from lazygrad.weak import WeakKeys

# What a second run of a function that starts now would have to enter, such as the running units of a sharded model.
surroundings: list[Callable[[], AbstractContextManager[Any]]] = []


class Variables(Protocol):
    """The Python variables that a checkpointed function names."""

    def keep_tensors(self, storages: Container[Storage]) -> None:
        """Stop watching the variables that hold any other tensor."""

    def defer_to(self, outer: Variables) -> None:
        """The call turns out to be part of another checkpoint, which has now returned."""

    def check_unchanged(self) -> None: ...


class _Checkpoint(Region):
    """One call of a checkpointed function. Only its `RematNode`s refer to it, so its inputs die with them."""

    inputs: Sequence[Original] = ()  # its arguments, which must not change before they are computed from again
    reads: outside_reads.Reads = WeakKeys()  # all that the recomputation starts from, such as a bias or a mask
    variables: Variables
    outer: _Checkpoint | None = None  # the checkpoint that it was called in
    _entered_in: ref[Recomputation] | None = None  # the last backward pass that has entered it

    def and_outer_ones(self) -> Iterator[_Checkpoint]:
        checkpoint: _Checkpoint | None = self
        while checkpoint is not None:
            yield checkpoint
            checkpoint = checkpoint.outer

    def watch(self, reads: outside_reads.Reads) -> None:
        self.reads = reads
        self.variables.keep_tensors({read.storage for read in outside_reads.distinct(reads)})

    def check_reads(self, node: Node) -> None:
        self.variables.check_unchanged()
        for read in outside_reads.distinct(self.reads):
            read.check_unchanged(node)

    def check_inputs(self, node: Node, recomputation: Recomputation) -> None:
        """Raise if what the function read has changed, since PyTorch would recompute from the new values.

        Elements are looked at only when a pass enters, since a hook may update a parameter later.
        """
        for value, storage, version, _ in self.inputs:
            if storage.version != version:
                raise RuntimeError(
                    f"an input of shape {tuple(value.spec.shape)} to a checkpointed function has been modified by an "
                    f"inplace operation: it is at version {storage.version}, and was at {version}"
                )
        if self._entered_in != ref(recomputation):
            for x in self.inputs:
                check_original(node, original_of(x.storage) or x, "a checkpointed function")
            self.check_reads(node)
            self._entered_in = ref(recomputation)
        if self.outer is not None:
            self.outer.check_inputs(node, recomputation)


def pull_recomputed(
    node: Node, gradients: Sequence[Tensor | None], recomputation: Recomputation
) -> Sequence[Tensor | None]:
    """`node.pull`, with its saved values recomputed. It has them only meanwhile, so a retained graph holds none."""
    remat_saved = node.saved_values()
    if not remat_saved:
        return node.pull(gradients)
    if checkpoint := getattr(remat_saved[0][0], "region", None):  # or else it only has weights to be refilled
        checkpoint.check_inputs(node, recomputation)
        recomputation.leave_regions_after(checkpoint)
    recomputation.leave_stores_after(node.serial)
    after = next((physical(x)._value() for x in gradients if x is not None), None)
    node.replace_saved([(recomputation.value(x, after), storage, version) for x, storage, version in remat_saved])
    try:
        return node.pull(gradients)
    finally:
        node.replace_saved(remat_saved)


class NewHistories:
    """A context that adds to a list each tensor to which this thread gives a history."""

    def __init__(self, tracked: list[ref[Tensor]]) -> None:
        self._tracked = tracked

    def __enter__(self) -> None:
        tracking.append(0)
        self._outer, mode.tracked = mode.tracked, self._tracked

    def __exit__(self, *exception: object) -> None:
        tracking.pop()
        mode.tracked = self._outer
        if mode.tracked is not None:
            mode.tracked += self._tracked


class Checkpointing:
    """The context in which a checkpointed function runs. Call `drop_saved` at the end of it."""

    def __init__(self, variables: Variables, is_reentrant: bool) -> None:
        self._variables, self._is_reentrant = variables, is_reentrant
        self.tracked: list[ref[Tensor]] = []  # the tensors that have got a history in it
        self.ends: list[Edge] = []  # of the function's results
        self.nodes: dict[Node, list[Saved]] = {}  # the function's, with what they now save

    def __enter__(self) -> Checkpointing:
        self._checkpoint = _Checkpoint()
        self._checkpoint.variables, self.start = self._variables, self._checkpoint.start
        self._recorder = RematRecorder(self._checkpoint)
        self._reads = outside_reads.OutsideReads(self._recorder)
        thread.tape.remat_recorders.append(self._recorder)
        read_listeners.append(self._reads)
        self._noting = NewHistories(self.tracked)
        self._noting.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        thread.tape.remat_recorders.pop()
        read_listeners.remove(self._reads)
        self._noting.__exit__()

    def drop_saved(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Replace what the function's gradient nodes have saved with the calls that computed it."""
        if any(level.keeps_derivatives for level in mode.levels):
            # A transform attaches its derivatives to values, and recomputed ones would have none.
            # PyTorch refuses a checkpoint inside `func.grad`.
            if all(level.has_tangents or not level.keeps_derivatives for level in mode.levels):
                self._only_watch(_parts(outputs, mode.levels))
            return
        inputs, outputs = [*map(physical, inputs)], [*map(physical, outputs)]
        inner, leaves = set[_Checkpoint](), dict[int, Tensor]()
        self.ends = [x._edge() for x in outputs]
        others = [x._edge() for x in inputs]  # which may be written to
        if not self._is_reentrant:  # an auxiliary loss on a module, say
            others += [x._result_of for reference in self.tracked if (x := reference()) is not None]
        found = {node: node.saved_values() for node in _nodes_behind(self._reads.first_node.serial, self.ends + others)}
        values = [x[0] for node, saved in found.items() if not node.is_rematerialized for x in saved]
        copies = iter(self._recorder.nodes_for(values))
        for node, saved in found.items():
            leaves |= {id(x): x for x in node.edges if x is not None and not isinstance(x, tuple)}
            if saved:
                if node.is_rematerialized:
                    inner.update(saved[0][0].region.and_outer_ones())
                else:
                    saved = [(next(copies), storage, version) for _, storage, version in saved]
                node.replace_saved(self._without_activations(saved))
                node.is_rematerialized = True
            self.nodes[node] = saved
        self._checkpoint.inputs = self._from_outside([Original.of(x, x._value()) for x in inputs])
        self._checkpoint.results = [ref(x._storage.value) for x in outputs]
        for checkpoint in inner:
            checkpoint.inputs = self._from_outside(checkpoint.inputs)
            outside_reads.drop(checkpoint.reads, self._reads_activation)
            checkpoint.watch(checkpoint.reads)
            checkpoint.variables.defer_to(self._variables)
            checkpoint.outer = checkpoint.outer or self._checkpoint
            self._recorder.enclose(checkpoint)
        self._reads.note_leaves(leaves.values())
        self._checkpoint.watch(self._reads.finish())
        if not any(self.nodes.values()) and (self._is_reentrant or any(map(draws_again, self.nodes))):
            self._check_at(self.ends, (), is_once=True)  # nothing is recomputed here, but PyTorch runs the function

    def _only_watch(self, outputs: Sequence[Tensor]) -> None:
        """Keep what the nodes have saved, and raise as a recomputation would once a gradient reaches an output."""
        nodes = nodes_since(self._reads.first_node.serial, outputs)
        saved = [value for node in nodes for value, _, _ in node.saved_values()]
        copies = self._recorder.nodes_for([value for value in saved if type(value) is Lazy])
        self._checkpoint.watch(self._reads.finish())
        self._check_at([x._edge() for x in outputs], copies, is_once=False)

    def _check_at(self, edges: Sequence[Edge], copies: Sequence[RematNode], is_once: bool) -> None:
        """The copies keep the reads alive. A hook outlives the backward pass, so one that checks once lets go."""
        first, waiting = self._reads.first_node, [(self._checkpoint, copies)]

        def check(gradient: Tensor) -> None:
            for checkpoint, _ in waiting:
                checkpoint.check_reads(first)
            if is_once:
                waiting.clear()

        add_own_hook([edge for edge in edges if type(edge) is tuple and edge[0].serial > first.serial], check)

    def _reads_activation(self, read: outside_reads.Read) -> bool:
        return read.storage.shared is None and self._is_activation(read.storage, read.version)

    def _is_activation(self, storage: Storage, version: int) -> bool:
        """Whether it holds a value that is recomputed, and so must not be kept. One that was written to is kept."""
        return storage is not UNWATCHED and storage.version == version and self._recorder.computes(storage.value)

    def _without_activations(self, saved: Iterable[Saved]) -> list[Saved]:
        """The entries, less the storages that would keep activations alive. The others stay for the version check."""
        return [
            (x, UNWATCHED, 0) if self._is_activation(storage, version) else (x, storage, version)
            for x, storage, version in saved
        ]

    def _from_outside(self, inputs: Iterable[Original]) -> list[Original]:
        return [x for x in inputs if not self._is_activation(x.storage, x.version)]


def _parts(tensors: Sequence[Tensor], levels: Sequence[Any]) -> Sequence[Tensor]:
    """What they consist of below the levels, such as their batches and their tangents."""
    return _parts([y for x in tensors for y in levels[-1].parts(x)], levels[:-1]) if levels else tensors


def nodes_since(serial: int, tensors: Iterable[Tensor]) -> Iterator[Node]:
    """The gradient nodes behind these tensors that are newer than the node with that serial."""
    return _nodes_behind(serial, [x._edge() for x in tensors])


def _nodes_behind(serial: int, edges: list[Edge]) -> Iterator[Node]:
    seen: set[Node] = set()
    for edge in edges:  # which grows
        if type(edge) is tuple and (node := edge[0]).serial > serial and node not in seen:
            seen.add(node)
            edges += node.edges
            yield node
