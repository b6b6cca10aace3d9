"""The innermost running `func` derivative, which is the only one that `.data` and `no_grad` views mind in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.function import Function
from lazygrad.core.base import mode
from lazygrad.core.gradients.backward import leads_to
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.steps import has_history, has_tangent, snapshot

_MESSAGE = (
    "a second derivative through a func transform whose function uses `.data` is not supported, since in PyTorch "
    "`.data` stops only the innermost one. Use detach(), which stops them all."
)


class Scope:
    """One run of the function of `grad`, `vjp` or `jvp`. It is `mode.scope` meanwhile."""

    def __init__(self, variables: Sequence[Tensor] = ()) -> None:
        """`variables` are what a gradient is taken for. Forward mode has none."""
        self._variables, self._levels = [x._edge() for x in variables], mode.levels
        self.stopped: list[Tensor] = []  # the differentiated tensors whose `.data` the function took

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        outer, mode.scope = mode.scope, self
        try:
            return function(*arguments)
        finally:
            mode.scope = outer

    def tracks(self, x: Tensor) -> bool:
        """Whether this gradient flows through `x`."""
        return bool(self._variables) and leads_to([x._edge()], self._variables)

    def note_data(self, x: Tensor) -> None:
        if mode.levels == self._levels and (self.tracks(x) if self._variables else self._levels[-1].owns(x._value())):
            self.stopped.append(snapshot(x))


class _Undifferentiable(Function):
    """Its first argument, with derivatives that lead to the others and raise."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *stopped: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(_MESSAGE)

    jvp = backward


def guarded(results: Sequence[Tensor], stopped: Sequence[Tensor]) -> list[Tensor]:
    """The results of a transform, made to raise at an outer derivative that PyTorch passes through a `.data`."""
    live = [x for x in stopped if has_tangent(x, mode.levels) or (mode.grad and has_history(x, mode.levels))]
    return [_Undifferentiable.apply(y, *live) if live and y.dtype.is_inexact else y for y in results]
