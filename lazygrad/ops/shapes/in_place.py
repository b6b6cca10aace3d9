"""The in-place forms of views, which change a tensor's shape and leave its storage alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from lazygrad.core.aliasing.twins import note_change
from lazygrad.core.aliasing.views import alias, leads_to, share
from lazygrad.core.aliasing.writes import check_writable, renew_history
from lazygrad.core.base import Tensor, mode
from lazygrad.core.layout.strides import geometry_of

P = ParamSpec("P")


def inplace_view(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of a view, such as `t_`.

    A tensor that has views stays their base, unless it loses elements. It then becomes a view of its former self.
    """

    @functools.wraps(function)
    def method(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        check_writable(self)
        former = alias(self)
        _take_history(former, self)
        result = function(former, *args, **kwargs)
        for level in mode.levels if mode.levels and geometry_of(result) != geometry_of(self) else ():
            level.check_reshaping(self)
        note_change(self._storage)
        share(self, result)
        _take_history(self, result if mode.grad else former)
        if self._history_base is former and leads_to(self, former):
            self._history_base = None
        if self._wants_gradient:
            renew_history(self)
        self._storage.version += self._counts_writes
        return self

    method.__name__ = f"{function.__name__}_"
    return method


def _take_history(target: Tensor, source: Tensor) -> None:
    target._history_base, target._result_of, target._wants_gradient = (
        source._history_base,
        source._result_of,
        source._wants_gradient,
    )
