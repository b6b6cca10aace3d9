"""Sets the grad mode for a block, and restores it even if Ctrl-C arrives as the block ends."""

from __future__ import annotations

import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lazygrad.core.base import inferring, mode


class _NativeExit:
    """An `__exit__` that runs the newest of a switch's `_undo` without entering a Python function.

    Python raises a pending `KeyboardInterrupt` on entry to a function, before any `try` of that function can help.
    `str.format` is the native callable that takes any arguments and returns something false. To fill its one field it
    looks up a missing key, which calls the dictionary's factory.
    """

    def __get__(self, switch: ModeSwitch | None, owner: type) -> Callable[..., Any]:
        if switch is None:  # as `ExitStack` asks for it
            return lambda switch, *exception: self.__get__(switch, owner)()
        undo = partial(next, map(any, iter(switch._undo.pop, None)))
        return partial("{0[0]!s:.0}".format, defaultdict(undo))


class ModeSwitch:
    """A context manager that sets `mode.grad`, and `mode.inference` unless that is None. Inference keeps grad off."""

    def __init__(self, grad: bool, inference: bool | None = None) -> None:
        self._grad, self._inference = grad, inference
        self._undo: list[Iterator[None]] = []  # for each open block, the native calls that restore the mode

    def __enter__(self) -> None:
        inference = mode.inference if self._inference is None else self._inference
        state, wanted = vars(mode), {"grad": self._grad and not inference, "inference": inference}
        before = {"grad": mode.grad} | ({} if self._inference is None else {"inference": mode.inference})
        calls: list[tuple[Any, ...]] = [(state.update, before)]
        if inference and not mode.inference:
            inferring.add(thread := threading.get_ident())
            calls.append((inferring.discard, thread))
        # Python handles signals after calls, so these last lines use operators.
        self._undo += [itertools.starmap(operator.call, calls)]
        state |= wanted

    __exit__ = _NativeExit()
