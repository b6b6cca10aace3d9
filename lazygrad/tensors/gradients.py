"""A tensor's side of differentiation: `requires_grad`, `grad`, hooks and `backward`."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from lazygrad.core.aliasing.views import detach, share, viewed_tensor
from lazygrad.core.base import Tensor, TensorBase, mode, stored_part
from lazygrad.core.conversion import clone, in_order
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.hooks import RemovableHandle, add_hook, hooks_at, tensor_hooks_used
from lazygrad.core.gradients.leaf_order import leaf_hooks_used
from lazygrad.core.physical import is_batched
from lazygrad.graph.dtypes import DType
from lazygrad.ops.backward import Tensors, backward

_RETAIN = "retain"  # the key of the hook that keeps a gradient


def _hooks_of(x: Tensor) -> dict[Any, Any]:
    edge = x._edge()
    if edge is None:
        raise RuntimeError("a tensor that does not require grad has no gradient to hook or to retain")
    if not isinstance(edge, tuple):
        leaf_hooks_used.add(True)
        x._leaf_hooks = {} if x._leaf_hooks is None else x._leaf_hooks
        return x._leaf_hooks
    return hooks_at(edge)


class Differentiating(TensorBase):
    @property
    def _is_tracked(self) -> bool:
        """`requires_grad`, counting the history that a running `func` transform hides from the program."""
        if self._history_base is not None:
            return self._edge() is not None or self._history_base._wants_gradient
        if self._cut_from is not None and self._result_of is None and (base := self._cut_from()) is not None:
            return base._wants_gradient and (mode.scope is None or mode.scope.tracks(base))
        return self._wants_gradient

    @property
    def requires_grad(self) -> bool:
        return self._is_tracked and (mode.scope is None or not mode.scope.hides(self._edge()))

    @requires_grad.setter
    def requires_grad(self: Tensor, wanted: bool) -> None:
        if self._node is not None:
            raise RuntimeError("you can only change requires_grad flags of leaf variables: use detach()")
        self.requires_grad_(wanted)

    def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
        if not isinstance(requires_grad, bool):
            raise TypeError(f"requires_grad must be a bool, not {type(requires_grad).__name__}")
        if self._node is not None:
            if not requires_grad:
                raise RuntimeError("you can only change requires_grad flags of leaf variables: use detach()")
        elif not requires_grad:
            self._wants_gradient &= self._cut_from is not None
            if self._history_version is not None and self._cut_base is not None:  # it is a plain view again
                self._history_base, self._cut_base = viewed_tensor(self), None
        elif mode.levels and not self._wants_gradient and is_batched(self):
            raise RuntimeError("requires_grad_() cannot be called on a batched tensor inside vmap. Use func.grad.")
        elif self.dtype.is_inexact:
            stored_part(self)._storage.check_changeable()
            if self._chain and (base := viewed_tensor(self)) is not None:
                self._cut_base = weakref.ref(base)
            self._wants_gradient, self._history_base, self._cut_from = (
                True,
                None,
                None,
            )  # history starts here, even for a view
            if mode.scope is not None:
                mode.scope.note_leaf(self)
        else:
            raise RuntimeError(f"only Tensors of floating point dtype can require gradients, not {self.dtype.name}")
        return self

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not isinstance(gradient, TensorBase):
                raise TypeError(f"grad must be a tensor or None, not {type(gradient).__name__}")
            if gradient._spec is not self._spec:
                have, want = (f"{s.dtype.name}{list(s.shape)} on {s.device}" for s in (gradient._spec, self._spec))
                raise RuntimeError(f"a gradient of {have} does not fit a tensor of {want}")
        self._grad = gradient

    @grad.deleter
    def grad(self) -> None:
        self._grad = None

    @property
    def grad_dtype(self) -> DType:
        return self.dtype

    @grad_dtype.setter
    def grad_dtype(self, dtype: DType | None) -> None:
        if dtype is not self.dtype:
            raise NotImplementedError("a grad_dtype other than the tensor's own dtype is not supported")

    @property
    def grad_fn(self) -> Node | None:
        return self._node if mode.scope is None or mode.scope.shows_node(self._edge()) else None

    @property
    def _node(self) -> Node | None:
        """`grad_fn`, counting the history that a running `func` transform hides from the program."""
        edge = self._edge()
        return edge[0] if isinstance(edge, tuple) else None

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def retains_grad(self) -> bool:
        return self._retains_grad

    def detach_(self: Tensor) -> Tensor:
        if self._history_base is not None:
            raise RuntimeError("Can't detach views in-place. Use detach() instead.")
        if mode.scope is not None:
            mode.scope.note_data(self)  # in PyTorch it too stops only the innermost derivative
        if mode.levels:
            share(self, detach(self))
        if (edge := self._result_of) is not None and edge[0].hooks and edge[1] in edge[0].hooks:
            self._leaf_hooks = edge[0].hooks[edge[1]]  # as in PyTorch, they serve it again if it comes to require grad
        self._result_of, self._wants_gradient, self._cut_from = None, False, None
        return self

    def backward(
        self: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensors | None = None,
    ) -> None:
        backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Call `hook` with this tensor's gradient. What it returns, unless None, takes the gradient's place."""
        hooks = _hooks_of(self)
        handle = add_hook(hooks, hook)
        tensor_hooks_used.add(True)
        if _RETAIN in hooks:
            hooks[_RETAIN] = hooks.pop(_RETAIN)  # the gradient is kept as the last hook leaves it
        return handle

    def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `hook` with this leaf once its `grad` has been updated."""
        if not self._is_tracked or self._node is not None:
            raise RuntimeError("only a leaf that requires grad accumulates a gradient")
        leaf_hooks_used.add(True)
        self._after_hooks = {} if self._after_hooks is None else self._after_hooks
        return add_hook(self._after_hooks, hook)

    def retain_grad(self: Tensor) -> None:
        hooks, edge, owner = _hooks_of(self), self._edge(), weakref.ref(self)
        if not isinstance(edge, tuple):
            return
        place = (edge[0].serial, edge[1])

        def keep(gradient: Tensor) -> None:
            x = owner()
            if x is not None and x._result_of and (x._result_of[0].serial, x._result_of[1]) == place:
                # Unlike a leaf's, it is always row-major, and each pass makes a new one.
                total = gradient if x._grad is None else x._grad + gradient
                x._grad = clone(total) if total._entries is not None else in_order(total, range(total.ndim))

        hooks[_RETAIN], self._retains_grad = keep, True
