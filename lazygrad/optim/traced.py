"""What `jit` needs to follow an optimizer's settings, and the schedulers that move them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar, cast

from lazygrad.core.tracer import Tracer, current_tracer

Step = TypeVar("Step", bound=Callable[..., None])


class TracedGroup(MutableMapping[str, Any]):
    """A parameter group as a traced function sees it. What it reads is guarded, and what it writes is repeated."""

    def __init__(self, tracer: Tracer, original: dict[str, Any]) -> None:
        self.tracer, self.original = tracer, original

    def __getitem__(self, name: str) -> Any:
        self.tracer.on_setting_read(self.original, name)
        return self.original[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, int | float):
            bool(value)  # guards whether a traced number is 0, which turns a term of the update off
        elif type(value) is tuple:
            value = tuple(x + 0 if isinstance(x, int | float) else x for x in value)  # plain, not traced, numbers
        self.tracer.on_setting_write(self.original, name)
        self.tracer.repeat(self.original.__setitem__, name, value)

    def __delitem__(self, name: str) -> None:
        self.tracer.refuse(f"it deleted the setting {name}")
        del self.original[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.original)

    def __len__(self) -> int:
        return len(self.original)


def untraced(group: Any) -> dict[str, Any]:
    return group.original if type(group) is TracedGroup else group


def repeated(step: Step) -> Step:
    """Decorates a scheduler's `step`, so that each replay of a jitted function that calls it steps it too."""

    @functools.wraps(step)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (tracer := current_tracer()).is_listening:
            return step(self, *args, **kwargs)
        tracer.on_scheduler_step(self)
        count, names = len(args), list(kwargs)
        return tracer.repeat(
            lambda *x: step(self, *x[:count], **dict(zip(names, x[count:], strict=True))), *args, *kwargs.values()
        )

    return cast(Step, method)
