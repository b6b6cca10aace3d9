"""Swaps what history has saved for recipes, and recomputes it when the backward pass arrives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING
from weakref import ref

from lazygrad.core.base import mode
from lazygrad.core.gradients.history import UNWATCHED, Node, Saved
from lazygrad.core.physical import physical
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.memory.remat import Region, RematRecorder
from lazygrad.engine.recorder import thread

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


class _Checkpoint(Region):
    """One call of a checkpointed function. Only recipes refer to it, so its inputs are let go of with those."""

    inputs: Sequence[Saved] = ()  # each with its spec in place of its value
    outer: _Checkpoint | None = None

    def and_outer_ones(self) -> Iterator[_Checkpoint]:
        checkpoint: _Checkpoint | None = self
        while checkpoint is not None:
            yield checkpoint
            checkpoint = checkpoint.outer

    def check_inputs(self) -> None:
        for spec, storage, version in self.inputs:
            if storage.version != version:
                raise RuntimeError(
                    f"an input of shape {tuple(spec.shape)} to a checkpointed function has been modified by an "
                    f"inplace operation: it is at version {storage.version}, and was at {version}"
                )
        if self.outer is not None:
            self.outer.check_inputs()


def pull_recomputed(node: Node, gradients: Sequence[Tensor | None], again: Recomputation) -> Sequence[Tensor | None]:
    """The node has its values only for this moment, so that a retained graph holds none of them."""
    recipes = node.saved_values()
    if not recipes:
        return node.pull(gradients)
    if checkpoint := getattr(recipes[0][0], "region", None):  # or else it only has weights to be refilled
        checkpoint.check_inputs()
        again.leave_regions_after(checkpoint)
    again.leave_stores_after(node.serial)
    after = next(physical(x)._value() for x in gradients if x is not None)
    node.replace_saved([(again.value(recipe, after), storage, version) for recipe, storage, version in recipes])
    try:
        return node.pull(gradients)
    finally:
        node.replace_saved(recipes)


class Checkpointing:
    """A context manager around the function. `drop_saved` comes last inside it."""

    def __enter__(self) -> Checkpointing:
        self._checkpoint, self._first_node = _Checkpoint(), Node((), ()).serial
        self._notebook = RematRecorder(self._checkpoint)
        thread.tape.remat_recorders.append(self._notebook)
        return self

    def __exit__(self, *exception: object) -> None:
        thread.tape.remat_recorders.pop()

    def drop_saved(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if any(level.keeps_derivatives for level in mode.levels):
            return  # they hang on the values, and recomputed ones would have none
        inputs, outputs = [*map(physical, inputs)], [*map(physical, outputs)]
        recipe, inner = self._notebook.recipe, set[_Checkpoint]()
        for node in nodes_since(self._first_node, [*outputs, *inputs]):  # the function may have written to an input
            if saved := node.saved_values():
                if node.has_recipes:
                    inner.update(saved[0][0].region.and_outer_ones())
                else:
                    saved = [(recipe(value), storage, version) for value, storage, version in saved]
                node.replace_saved(self._without_own_storages(saved))
                node.has_recipes = True
        self._checkpoint.inputs = self._without_own_storages(
            [(x._spec, x._storage, x._storage.version) for x in inputs]
        )
        self._checkpoint.results = [ref(x._storage.value) for x in outputs]
        for checkpoint in inner:
            checkpoint.inputs = self._without_own_storages(checkpoint.inputs)
            checkpoint.outer = checkpoint.outer or self._checkpoint
            self._notebook.enclose(checkpoint)

    def _without_own_storages(self, saved: Iterable[Saved]) -> list[Saved]:
        """A cell would hold the value that is to go. One that has been written to stays, for its error."""
        computes = self._notebook.computes
        return [
            (x, UNWATCHED, 0)
            if storage is UNWATCHED or (storage.version == version and computes(storage.value))
            else (x, storage, version)
            for x, storage, version in saved
        ]


def nodes_since(serial: int, tensors: Iterable[Tensor]) -> Iterator[Node]:
    """The history that has been added to these tensors after the node with that serial."""
    seen: set[Node] = set()
    edges = [x._edge() for x in tensors]
    for edge in edges:  # which grows
        if type(edge) is tuple and (node := edge[0]).serial > serial and node not in seen:
            seen.add(node)
            edges += node.edges
            yield node
