"""Learns which functions run, for a search that has had to leave some out. It slows Python while it is on."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Watch:
    """Collects the id of the code of each function that this thread calls, until `stop`."""

    def __init__(self) -> None:
        self.codes: set[int] = set()
        self._set_hook: Callable[[Any], None] | None = None
        if isinstance(outer := getattr(sys.gettrace() or sys.getprofile(), "__self__", None), Watch):
            self.codes = outer.codes
        elif sys.gettrace() is None or sys.getprofile() is None:
            self._set_hook = sys.settrace if sys.gettrace() is None else sys.setprofile
            self._set_hook(self._note)
        else:
            warnings.warn(
                "checkpoint: with both a trace and a profile function set, changes to the Python state that "
                "installed packages read may go unnoticed",
                stacklevel=2,
            )

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        self.codes.add(id(frame.f_code))

    def stop(self) -> None:
        if self._set_hook is not None:
            self._set_hook(None)
        self._set_hook = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        set_hook = self._set_hook
        self.stop()
        yield
        if set_hook is not None:
            self._set_hook = set_hook
            set_hook(self._note)
