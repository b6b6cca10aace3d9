"""Stand-ins for what steers machinery that lazygrad does not have. They take any arguments, and do nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def hint(*args: Any, **kwargs: Any) -> None:
    pass


def no(*args: Any, **kwargs: Any) -> bool:
    return False


@contextlib.contextmanager
def no_effect(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def unchanged(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A decorator, with or without keyword arguments."""
    return unchanged if function is None else function


def decorator_with_no_effect(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """As `unchanged`, for a decorator that is always called with arguments first."""
    return unchanged
