"""What `jit` needs to follow an optimizer's settings, and the schedulers that move them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lazygrad.core.tracer import current_trace

if TYPE_CHECKING:
    from lazygrad.tracing.trace import Trace


Step = TypeVar("Step", bound=Callable[..., None])


class TracedGroup(MutableMapping[str, Any]):
    """A parameter group as a traced function sees it. What it reads is guarded, and what it writes is repeated."""

    def __init__(self, trace: Trace, original: dict[str, Any]) -> None:
        self.trace, self.original = trace, original

    def __getitem__(self, name: str) -> Any:
        group, moved = self.original, self.trace.moved
        if (id(group), name) in moved or (id(group) in moved and name != "params"):
            self.trace.refuse(f"it read the setting {name} after changing it")
        self.trace.guards.require_item(group, name)
        return group[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, int | float):
            bool(value)  # a replay must agree on whether it is 0, which turns a term of the update off
        elif type(value) is tuple:
            value = tuple(x + 0 if isinstance(x, int | float) else x for x in value)
        self.trace.moved.add((id(self.original), name))
        self.trace.repeat(self.original.__setitem__, name, value)

    def __delitem__(self, name: str) -> None:
        self.trace.refuse(f"it deleted the setting {name}")
        del self.original[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.original)

    def __len__(self) -> int:
        return len(self.original)


def untraced(group: Any) -> dict[str, Any]:
    return group.original if type(group) is TracedGroup else group


def repeated(step: Step) -> Step:
    """A scheduler's `step`, which each replay of a jitted function that calls it calls too."""

    @functools.wraps(step)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        if (trace := current_trace()) is None:
            return step(self, *args, **kwargs)
        with trace.tracing_suspended():
            trace.moved.update(map(id, self.optimizer.param_groups))
            trace.guards.moved.append(self)
        count, names = len(args), list(kwargs)
        return trace.repeat(
            lambda *x: step(self, *x[:count], **dict(zip(names, x[count:], strict=True))), *args, *kwargs.values()
        )

    return cast(Step, method)
