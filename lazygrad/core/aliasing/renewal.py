"""What a view does after a write to its storage: it takes its value again, and its history if PyTorch's would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.views import TIED, hidden_base, live_base, taken_from, version_of, viewed_tensor, whole
from lazygrad.core.aliasing.write_back import follow
from lazygrad.core.base import Tensor, TensorBase, mode, note_history, wrap
from lazygrad.core.gradients.history import Doubt, Node, cast_doubt, next_serial
from lazygrad.core.tracer import is_tracing
from lazygrad.engine.record.lazy import Lazy


class _Outdated(Node):
    """The history of a `tied_view` whose storage has been written to."""

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        raise RuntimeError(f"a gradient has reached {TIED}")


class _DeadEnd(Node):
    """The history of a view after a write, if its base does not require grad."""

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return []


def _is_outdated(x: TensorBase) -> bool:
    """Whether a write has counted since a view got its history. One through `.data` or an array does not."""
    return x._history_version is not None and x._history_version != version_of(x)


def _skip_leaf(x: TensorBase) -> None:
    """If the base of an outdated view is itself a view that was made a leaf, go past it, as PyTorch does."""
    leaf: Any = x._history_base
    was_view = leaf._history_version is not None or leaf._base_of is not None
    if was_view and leaf._wants_gradient and leaf._result_of is None and leaf._base is not None:
        base = viewed_tensor(leaf)
        x._history_base = base if base is not None and base._storage is x._storage else whole(x._storage)


def _renew_history(x: TensorBase, fresh: Tensor, start: int, is_outdated: bool) -> None:
    """Take the history of the same view, `fresh`, if PyTorch would. Its nodes have serials after `start`."""
    is_plain = not (mode.levels or is_tracing())  # both change histories, and count no write for it
    if is_plain and not is_outdated and x._history_version is not None and x._viewed is not None:
        return
    if fresh._wants_gradient:
        x._result_of, x._wants_gradient = fresh._result_of, True
        cast_doubt([fresh._result_of], start, Doubt.STRIDES)  # PyTorch's is one `as_strided`, whatever the view was
        if mode.scope is not None:  # `func.grad` takes back the histories that its function's writes have given
            note_history(x)
    elif x._result_of is None:
        return  # it stays outdated, in case the base comes to require grad
    elif is_outdated and not mode.levels:
        x._result_of = (_DeadEnd([], [x._spec]), 0)
    else:
        x._result_of, x._wants_gradient = None, False
    x._history_version = version_of(x)


class Aliasing(TensorBase):
    @property
    def _base(self) -> Tensor | None:
        """The tensor that this is a view of."""
        if self._storage.version < 0:
            return None  # inference mode notes no views
        if self._base_of is not None:
            return hidden_base(self)
        base = viewed_tensor(self)
        return base if base is None or (further := base._base) is None else further

    def _replay(self) -> Lazy:
        """Take the view again, of what the storage holds now."""
        if (is_outdated := _is_outdated(self)) and self._history_base is not None:
            _skip_leaf(self)
        base, seen, start = live_base(self), self._storage.value, next_serial()
        enabled, mode.grad = mode.grad, True
        try:
            fresh = follow(wrap(seen), [*self._chain])[-1] if base is None else taken_from(base, self)
        finally:
            mode.grad = enabled
        if base is not None:
            _renew_history(self, fresh, start, is_outdated)
        elif self._tied_version not in (None, self._storage.version) and self._result_of is not None:
            # Without the edge, `autograd.grad` would skip the node as one that leads to none of its inputs.
            self._result_of = (_Outdated([self._result_of], [self._spec]), 0)
        value = fresh._value()
        shared = self._storage.shared
        self._viewed = (seen, value) if shared is None else (shared.stamp, None)  # type: ignore[assignment]
        if self._retains_grad and base is not None and self._result_of is not None:
            self.retain_grad()  # type: ignore[attr-defined]
        return value

    def _catch_up(self) -> None:
        """Give a view with no history that of its base, if the base requires grad and there has been a write."""
        base = self._history_base if self._cut_base is None else self._cut_base()
        if base is None or not base._wants_gradient or self._result_of is not None or not _is_outdated(self):
            return
        if base._storage is self._storage:
            self._history_base, self._cut_base = base, None
            self._replay()
