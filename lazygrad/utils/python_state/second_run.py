"""What it takes to run a checkpointed function again, as PyTorch does, and to leave no trace in any tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lazygrad.core import autocast, kept_casts
from lazygrad.core.base import Storage, Tensor, mode
from lazygrad.core.gradients.checkpointing import surroundings
from lazygrad.core.gradients.history import read_listeners
from lazygrad.engine.memory.remat import refills
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.engine.recorder import thread
from lazygrad.ops.random.defaults import draw_listeners
from lazygrad.ops.random.generator import Generator
from lazygrad.ops.random.state import Position


class Draws:
    """A context that notes where each generator stood before this thread's first draw from it."""

    def __init__(self) -> None:
        self._tape, self.starts = thread.tape, dict[Generator, Position]()

    def __enter__(self) -> None:
        draw_listeners.append(self._note)

    def __exit__(self, *exception: object) -> None:
        draw_listeners.remove(self._note)

    def _note(self, generator: Generator) -> None:
        if thread.tape is self._tape and generator not in self.starts:
            self.starts[generator] = generator._position()

    def rewind(self) -> None:
        for generator, position in reversed(self.starts.items()):  # two may share a stream, and the earlier counts
            generator._move(position)


class Call:
    """A call of a checkpointed function, with the modes that it ran in. Make it before the first run."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs, self.draws = function, args, kwargs, Draws()
        casts, self._surroundings, self._effects = autocast.state, [*surroundings], _effect_serial()
        self._casts = {"dtypes": {**casts.dtypes}, "chosen": {**casts.chosen}, "caches": casts.caches}

    def is_repeatable(self) -> bool:
        """Ask after the first run. A transform will have ended, and other ranks would not join a collective.

        In a sharded model a second run starts with a gather, which raises unless all ranks join it.
        """
        return not mode.levels and bool(self._surroundings or (not refills and self._effects == _effect_serial()))

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """The modes and the random numbers of the first run. Tensors and generators are then left as they were."""
        present = Draws()
        present.starts = {generator: generator._position() for generator in self.draws.starts}
        with contextlib.ExitStack() as stack:
            _set(stack, mode, grad=True, inference=False, tracked=None, saved_hooks=None)
            _set(stack, autocast.state, **self._casts, first_values={}, block=kept_casts.Block())
            for surrounding in self._surroundings:
                stack.enter_context(surrounding())
            stack.callback(present.rewind)
            self.draws.rewind()
            with present, _Writes():
                yield


def _effect_serial() -> int | None:
    return None if (token := thread.tape.effect_token) is None else token.serial


def _set(stack: contextlib.ExitStack, owner: Any, **values: Any) -> None:
    stack.callback(vars(owner).update, {name: getattr(owner, name) for name in values})
    vars(owner).update(values)


class _Writes:
    """A context that undoes this thread's writes to older tensors. It is in `read_listeners` meanwhile."""

    def __init__(self) -> None:
        self._tape, self._start = thread.tape, next_serial()
        self._storages: dict[Storage, tuple[Lazy, int]] = {}
        self._histories: list[tuple[Tensor, Any, bool]] = []

    def __enter__(self) -> None:
        read_listeners.append(self)

    def __exit__(self, *exception: object) -> None:
        read_listeners.remove(self)
        for storage, (value, version) in self._storages.items():
            storage.value, storage.version = value, version
        for x, result_of, wants_gradient in reversed(self._histories):
            x._result_of, x._wants_gradient = result_of, wants_gradient

    def note(self, tensors: Sequence[Tensor], values: Sequence[Lazy]) -> None:
        """An update of state, such as batch norm's, shows only as a read."""
        for x in tensors if thread.tape is self._tape else ():
            storage = x._storage
            is_plain = type(storage) is Storage and storage.shared is None
            if is_plain and type(value := storage.value) is Lazy and value.serial < self._start:
                self._storages.setdefault(storage, (value, storage.version))

    def note_write(self, x: Tensor) -> None:
        if thread.tape is not self._tape:
            return
        if x._storage.shared is not None:
            raise NotImplementedError("a write to shared memory cannot be undone")
        self.note([x], ())
        if x._storage in self._storages:
            self._histories += [(y, y._result_of, y._wants_gradient) for y in (x, x._history_base) if y is not None]

    def note_picked(self, x: Tensor, value: Lazy, pick: Any) -> None: ...

    def note_result_read(self, x: Tensor) -> None: ...
