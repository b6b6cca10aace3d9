"""The level of forward-mode differentiation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import ref

import numpy as np

from lazygrad.core.aliasing import write_back
from lazygrad.core.aliasing.views import alias, share, whole
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Storage, Tensor, mode, wrap
from lazygrad.core.conversion import convert
from lazygrad.core.gradients.history import apply
from lazygrad.core.layout import strides
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import is_batched, running
from lazygrad.core.sharing.host import array_of
from lazygrad.core.sharing.mirrors import Mirrors
from lazygrad.core.sharing.saved_values import note_copy
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.transforms import steps
from lazygrad.transforms.level import Level
from lazygrad.transforms.opaque import Opaque, Outputs
from lazygrad.transforms.proxy import Proxy
from lazygrad.transforms.steps import renewed, snapshot, viewed
from lazygrad.transforms.tangent_ops import as_in_pytorch, tangent_op
from lazygrad.transforms.tangent_storage import copy_like, has_dense_storage, lie_alike, spread_like
from lazygrad.transforms.ties import is_tie
from lazygrad.transforms.writing import batched_like
from lazygrad.weak import WeakKeys


def _is_whole_subscript(traced_op: TracedOp) -> bool:
    """Whether it is such as `x[...]` or `x[:, :]`, to which PyTorch gives the very tangent that `x` has."""
    if traced_op.name != "slice" or traced_op.static is None:
        return False
    return len(traced_op.static["pattern"]) != 1 and traced_op.specs[0].shape == traced_op.graph.inputs[0].shape


def _alive(references: Iterable[ref[Any]]) -> list[Any]:
    return [x for reference in references if (x := reference()) is not None]


def _laid_out_as(tangent: Tensor, primal: Tensor) -> Tensor:
    """The tangent with its primal's strides. One with gaps is left alone, since only its `vmap` can change those."""
    return tangent if tangent._chain else strides.laid_out(tangent, strides.preserved_strides(primal))


class _Dual(Proxy):
    """The storage of a dual tensor."""

    __slots__ = ("tangent", "has_base")

    tangent: Callable[[], Tensor]  # the one that writes go to
    has_base: bool  # whether it was made with history on

    def _sources(self) -> tuple[Tensor, ...]:
        return self.source, self.tangent()


class Forward(Level):
    has_tangents = True

    def __init__(self) -> None:
        self._tangents: WeakKeys[Any, Tensor] = WeakKeys()  # by value
        self._duals: list[ref[Tensor]] = []
        self._shown: WeakKeys[Storage, list[ref[Tensor]]] = WeakKeys()  # by primal: the tangents that the program has
        self._primals: WeakKeys[Storage, Tensor] = WeakKeys()  # the reverse: by such a tangent, its primal
        self._given: WeakKeys[Storage, list[ref[Proxy]]] = WeakKeys()  # by tangent: the duals that were made with it
        self._compact: WeakKeys[Storage, Tensor] = WeakKeys()  # by dual: a copied tangent that has no gaps yet
        self._with_one_tangent: WeakKeys[Storage, bool] = WeakKeys()  # see `_is_whole_subscript`
        self._mirrors = Mirrors()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        try:
            with super().opened():
                yield
        finally:
            for table in self._tangents, self._shown, self._primals, self._given, self._compact:
                table.clear()
            self.release(_alive(self._duals))
            self._mirrors.share()

    def release(self, tensors: Iterable[Tensor]) -> None:
        """Turn this level's duals and their views into ordinary views of their primals, once the level has ended."""
        for x in tensors:
            if isinstance(storage := x._storage, _Dual) and storage.level is self:
                is_apart = any(is_tie(step) or step.name == steps.detach.name for step, _ in x._chain)
                storage.release(
                    x, storage.has_base and not is_apart and x._wants_gradient == storage.source._is_tracked
                )

    @contextlib.contextmanager
    def opened_for_all_threads(self) -> Iterator[None]:
        """As `opened`, and also for each thread that runs no transform of its own, as PyTorch's dual level is."""
        is_outermost, self.runs_one_function = not mode.levels, False
        with self.opened():
            if is_outermost:
                type(mode).levels = (self,)
            try:
                yield
            finally:
                if is_outermost:
                    type(mode).levels = ()

    def owns(self, value: Any) -> bool:
        return value in self._tangents

    def holds_back(self, storage: Storage) -> bool:
        """Tangents too, since this level must hear of each write to one."""
        return super().holds_back(storage) or storage in self._primals or storage in self._given

    def array_of(self, x: Tensor) -> np.ndarray:
        if any(level.keeps_derivatives for level in mode.levels if level is not self):
            return super().array_of(x)
        if not isinstance(storage := x._storage, _Dual) or storage.level is not self:
            return self._mirrors.array_of(x)
        primal = alias(x)
        storage.release(primal, has_base=False)
        with running(mode.levels[: mode.levels.index(self) + 1]):
            return array_of(primal)

    def tangent(self, x: Tensor) -> Tensor | None:
        return self._tangents.get(x._value())

    def shown_primal(self, x: Tensor) -> Tensor:
        """A view of `x` with no tangent. This is the innermost level."""
        primal = steps.primal(x)
        if isinstance(x._storage, _Dual):
            self._duals.append(ref(primal))
        return primal

    def placed_tangent(self, x: Tensor, wholes: dict[Storage, Tensor]) -> Tensor | None:
        """The tangent as the program gets it. Views of one storage get views of one of the `wholes`."""
        if (tangent := self.tangent(x)) is None:
            return None
        with self.below():
            storage, path = x._storage, [*x._chain]
            if storage not in wholes and (found := self._whole_tangent(storage)) is not None:
                wholes[storage] = found
            if storage not in wholes or any(is_tie(traced_op) for traced_op, _ in path):
                return copy_like(x, tangent)
            with ModeSwitch(steps.has_history(tangent, mode.levels)):
                return viewed(wholes[storage], path)

    def note_results(self, wholes: dict[Storage, Tensor]) -> None:
        """Note that the `wholes` that a function returns stand for the tangents that gradients may have saved."""
        for storage, result in wholes.items():
            if not isinstance(storage, _Dual) and not (tangent := self._tangents[storage.value])._chain:
                note_copy(result, tangent._storage, result._value())

    def _whole_tangent(self, storage: Storage) -> Tensor | None:
        """The tangent of a storage's whole value, in the same layout. None if it cannot have that."""
        if (tangent := self._tangents.get(storage.value)) is None:
            return None
        if not (isinstance(storage, _Dual) and storage.level is self):
            return strides.laid_out(snapshot(tangent), storage.strides) if has_dense_storage(storage) else None
        if (compact := self._compact.pop(storage, None)) is not None:  # only now, since the storage may be much larger
            spread = spread_like(storage.source, compact)
            if spread is not compact:
                share(compact, spread)
                compact._history_base, compact._result_of = spread._history_base, spread._result_of
                self._watch(compact, storage)
        return storage.tangent()

    def _watch(self, tangent: Tensor, dual: Proxy) -> None:
        self._given[tangent._storage] = [*map(ref, [*_alive(self._given.get(tangent._storage, ())), dual])]

    def shown_tangent(self, x: Tensor) -> Tensor | None:
        """A tangent that stays that of `x` when either is written to. This is the innermost level."""
        if (shown := self.placed_tangent(x, {})) is None or shown._storage in self._given:
            return shown  # a dual writes to the tangent that it was given
        self._primals[shown._storage] = x
        self._shown[x._storage] = [*map(ref, [*_alive(self._shown.get(x._storage, ())), shown])]
        return shown

    def check_reshaping(self, x: Tensor) -> None:
        if x._storage in self._with_one_tangent:
            raise NotImplementedError(
                "forward mode: reshaping a tensor in place is not supported after a subscript such as x[...], where "
                "PyTorch reshapes the tangent of both. Use the form that returns a view, such as transpose."
            )

    def written(self, owner: Tensor) -> None:
        storage = owner._storage
        if (
            isinstance(storage, Proxy)
            and storage.level is self
            and mode.grad
            and steps.has_history(owner, mode.levels[:-1])
        ):
            self._pass_history_on(owner, storage)
        if (x := self._primals.pop(storage, None)) is not None:
            try:
                self._take_tangent(x, storage)
            finally:
                self._primals[storage] = x
        for dual in _alive(self._given.get(storage, ())):
            dual._seen = None  # so that its views are taken again
            self._refresh_shown(dual)
        self._refresh_shown(storage)
        self._mirrors.refresh()

    def _pass_history_on(self, dual: Tensor, storage: Proxy) -> None:
        """Give a dual's primal the history that a write has given the dual, which is a view of it."""
        new, old = snapshot(dual), wrap(storage.value)
        with self.below():
            assign(storage.source, renewed(write_back.written(old, [*dual._chain], new)))
        storage.keep_value()

    def _refresh_shown(self, storage: Storage) -> None:
        for shown in _alive(self._shown.get(storage, ())):
            if (x := self._primals.get(shown._storage)) is not None:
                tangent = self.tangent(x)
                with self.below():
                    assign(shown, 0 if tangent is None else tangent)

    def _take_tangent(self, x: Tensor, storage: Storage) -> None:
        """Give `x` the value of that storage as its tangent. Its own elements stay, so that counts as no write."""
        shown = [y for y in _alive(self._shown.get(x._storage, ())) if y._storage is storage]
        with ModeSwitch(False):
            new, target = steps.primal(x)._value(), alias(x)
            self._tangents[new] = snapshot(shown[0] if shown else whole(storage))
            target._counts_writes = False
            assign(target, wrap(new))

    def lowered(self, x: Tensor) -> Tensor:
        return snapshot(x)

    def parts(self, x: Tensor) -> list[Tensor]:
        return [x] if (tangent := self.tangent(x)) is None else [x, tangent]

    def call(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        if traced_op.name == steps.primal.name:
            return [renewed(*tensors)]
        results = apply(traced_op, tensors, numbers, site)
        given: list[Any] = [*map(self.tangent, tensors)]
        operands = tuple([tangent is not None for tangent in given])
        if True in operands and not mode.inference and (derived := tangent_op(traced_op, operands)):
            candidates = [*tensors, *given]
            for i in derived.detached:
                candidates[i] = candidates[i].detach()
            pushed = apply(derived.traced_op, [candidates[i] for i in derived.read], numbers, site)
            for i, tangent in zip(derived.results, pushed, strict=True):
                tangent = as_in_pytorch(tangent, results[i], traced_op)
                self._tangents[results[i]._value()] = _laid_out_as(tangent, results[i])
            if _is_whole_subscript(traced_op):
                self._with_one_tangent[tensors[0]._storage] = True
        return results

    def call_opaque(self, operation: Opaque, given: Sequence[Any], lowered: Sequence[Any]) -> tuple[Outputs, Outputs]:
        seeds = [None if x is y else self.tangent(x) for x, y in zip(given, lowered, strict=True)]
        with self.below():
            plain = operation.run(lowered)
            pushed = [None] * len(plain) if mode.inference else operation.push(lowered, plain, seeds)
        outputs = [*plain]
        for i, tangent in enumerate(pushed):
            if tangent is not None:
                if plain[i]._storage.shared is not None:
                    outputs[i] = snapshot(plain[i])
                self._tangents[outputs[i]._value()] = tangent
        return plain, tuple(outputs)

    def dual(self, primal: Tensor, tangent: Tensor) -> Tensor:
        """A tensor that shares the storage of `primal` and has that tangent. This is the innermost level."""
        for x in (primal, tangent):
            if not x.dtype.is_inexact:
                raise ValueError(f"a dual tensor and its tangent must be floating point, not {x.dtype.name}")
        if self.owns(primal._value()) or self.owns(tangent._value()):
            raise RuntimeError("make_dual: the tensor and its tangent must not have a tangent at this level already")
        if tangent.shape != primal.shape:
            raise RuntimeError(
                f"a tangent of shape {tuple(tangent.shape)} does not fit a tensor of shape {tuple(primal.shape)}"
            )
        with self.below():
            tangent, history = convert(tangent, primal._spec.device, primal.dtype), renewed(primal)._edge()
            if is_copied := not lie_alike(primal, tangent):
                tangent = copy_like(primal, renewed(tangent))
        is_recording = mode.grad

        def read() -> Any:
            with ModeSwitch(is_recording):
                value = renewed(primal)._value()
            if self.is_open:
                self._tangents[value] = tangent
            return value

        def write(old: Any, new: Any) -> None:
            nonlocal tangent
            with ModeSwitch(False):
                assign(primal, renewed(wrap(new)))
            if self.is_open:
                if self._tangents.get(old) is tangent:
                    self._tangents[old] = snapshot(tangent)
                if is_batched(primal):  # the new tangent may differ between items, where the old one did not
                    tangent = batched_like(primal, tangent)
                assign(tangent, self._tangents.get(new, 0))

        storage = _Dual(primal, read, write)
        storage.tangent, storage.has_base = lambda: tangent, is_recording
        if is_copied:
            self._compact[storage] = tangent
        result = steps.with_gaps_of(primal, storage.tensor(strides.strides(primal)))
        result._result_of, result._wants_gradient = history, history is not None  # type: ignore[assignment]
        self._duals.append(ref(result))
        self._watch(tangent, storage)
        return result
