"""Runs a function with nothing computed, and afterwards puts back the tensors and modules that it changed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lazygrad.core.base import Storage, mode
from lazygrad.core.tracer import Watched, spying
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.ops.random.generator import Generator
from lazygrad.tracing.borrowing import is_shared
from lazygrad.tracing.guards import Guards
from lazygrad.tracing.trace import Trace

KEEP_STATE_OUTSIDE = "Take the state as an input and return the new one."


class _Objects(Guards):
    """Notes the attributes of each module that is older than the trial, and the items of its lists and dicts."""

    def __init__(self) -> None:
        super().__init__()
        self.met: dict[int, Watched] = {}
        self.tables: list[tuple[Any, Any]] = []  # each with a copy

    def watch(self, owner: Watched) -> bool:
        if id(owner) not in self.met:
            self.met[id(owner)] = owner
            if attributes := vars(owner):  # one that is being made has none yet
                tables = [attributes, *(x for x in attributes.values() if isinstance(x, dict | list))]
                self.tables += [(table, copy.copy(table)) for table in tables]
        return False

    def restore(self) -> None:
        for table, before in reversed(self.tables):
            if _identities(table) != _identities(before):
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(before)


def _identities(table: Any) -> list[int]:
    return list(map(id, [*table, *table.values()] if isinstance(table, dict) else table))


class Trial(Trace):
    """The spies of `jit` tell it of each tensor and module that the function touches."""

    why_unreadable = (
        "export: a tensor's values cannot be read inside an exported function, since C runs none of its Python. That "
        "includes item(), printing, `if tensor:`, a move to another device and a shape that depends on data. "
        "Choose with `where`, or return the tensor."
    )
    guards: _Objects

    def __init__(self) -> None:
        super().__init__(())
        self.guards = _Objects()
        self.start = next_serial()
        self._new: set[int] = set()  # the identities of tensors that the function made
        self._tensors: dict[int, tuple[Any, dict[str, Any]]] = {}  # the older ones, each with its state
        self._storages: dict[Storage, tuple[Lazy, int]] = {}  # theirs, each with its value and version

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        tape, effect_token = recorder.thread.tape, recorder.thread.tape.effect_token
        observer, mode.observer = mode.observer, None  # anomaly mode reads every result
        try:
            with spying():
                tape.trace, self.is_looking = self, True
                yield
            if tape.effect_token is not effect_token:
                raise NotImplementedError("export: the function has a collective, and C runs it in one process")
            self._refuse_writes()
        finally:
            tape.trace, self.is_looking, mode.observer = None, False, observer
            tape.effect_token = effect_token  # so its collectives never run, and no other rank need match them
            self._restore()

    def captured(self) -> list[Lazy]:
        """The storage of the older tensors that the function used."""
        return [value for value, _ in self._storages.values()]

    def meet(self, x: Any) -> None:
        state = x.__dict__
        if "_storage" not in state:
            self._new.add(id(x))
        elif id(x) not in self._new and id(x) not in self._tensors and self._is_older(storage := state["_storage"]):
            self._tensors[id(x)] = x, dict(state)
            with self.tracing_suspended():
                if not is_shared(storage):  # or else each use takes a snapshot, which becomes a weight
                    self._storages.setdefault(storage, (storage.value, storage.version))

    def writes_shared(self, storage: Storage) -> None:
        if is_shared(storage):
            raise RuntimeError(f"export: the function writes to memory that an array shares. {KEEP_STATE_OUTSIDE}")

    def _is_older(self, storage: Storage) -> bool:
        """The status of the checks is made while the spies look away."""
        return storage in self._storages or storage.shared is not None or storage.value.serial < self.start

    def draw(self, action: Callable[[], Sequence[Any]]) -> list[Any]:
        if not isinstance(getattr(action, "__self__", None), Generator):
            raise RuntimeError(f"export: the function steps an optimizer. {KEEP_STATE_OUTSIDE}")
        raise NotImplementedError(
            "export: the function draws random numbers, which would be the same in every run. For dropout, call "
            "eval() on the model. Otherwise take the noise as an input."
        )

    def _refuse_writes(self) -> None:
        for x, before in self._tensors.values():
            storage = before["_storage"]
            is_rebound = any(x.__dict__.get(name) is not before.get(name) for name in ("_storage", "_chain", "_grad"))
            if is_rebound or (storage in self._storages and storage.value is not self._storages[storage][0]):
                spec = before["_spec"]
                raise RuntimeError(
                    f"export: the function writes to a tensor from outside it ({spec.dtype.name}{list(spec.shape)}) "
                    f"or to its grad, and an exported model keeps no state. {KEEP_STATE_OUTSIDE} For batch norm, "
                    "call eval() on the model."
                )

    def _restore(self) -> None:
        for storage, (value, version) in self._storages.items():
            storage.value, storage.version = value, version
        for x, before in self._tensors.values():
            x.__dict__.update(before)
            for name in x.__dict__.keys() - before.keys():
                del x.__dict__[name]
        self.guards.restore()
