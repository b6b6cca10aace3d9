"""Runs a function with nothing computed, and afterwards restores the tensors and modules that it changed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from lazygrad.core.base import Storage, mode
from lazygrad.core.tracer import Tracer, Watched
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.ops.random.generator import Generator
from lazygrad.tracing import hooks
from lazygrad.tracing.snapshots import is_shared

KEEP_STATE_OUTSIDE = "Take the state as an input and return the new one."


class ExportTracer(Tracer):
    """Notes the state of each tensor and module from outside, and raises for what a C function cannot do."""

    why_unreadable = (
        "export: a tensor's values cannot be read inside an exported function, since C runs none of its Python. That "
        "includes item(), printing, `if tensor:`, a move to another device and a shape that depends on data. "
        "Choose with `where`, or return the tensor."
    )

    def __init__(self) -> None:
        self.start = next_serial()
        self.made: set[int] = set()
        self.values: dict[Storage, Lazy] = {}  # of the tensors from outside, before the function ran
        self._versions: dict[Storage, int] = {}
        self._tensors: dict[int, tuple[Any, dict[str, Any]]] = {}  # by id, each with a copy of its fields
        self._objects: dict[int, Watched] = {}
        self._tables: list[tuple[Any, Any]] = []  # their dictionaries and the lists and dicts in those, with copies

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        tape, effect_token = recorder.thread.tape, recorder.thread.tape.effect_token
        observer, mode.observer = mode.observer, None  # anomaly mode reads every result
        try:
            with hooks.installed():
                tape.trace, self.is_listening = self, True
                yield
            if tape.effect_token is not effect_token:
                raise NotImplementedError("export: the function has a collective, and C runs it in one process")
            self._refuse_writes()
        finally:
            tape.trace, self.is_listening, mode.observer = None, False, observer
            tape.effect_token = effect_token  # so its collectives never run, and no other rank need match them
            self._restore()

    def on_attribute(self, owner: Watched, name: str, is_own: bool, frame: FrameType) -> bool:
        if (is_own or not owner._is_guarded_whole) and id(owner) not in self._objects:
            self._objects[id(owner)] = owner
            if attributes := vars(owner):  # an object that the function is constructing has none yet
                tables = [attributes, *(x for x in attributes.values() if isinstance(x, dict | list))]
                self._tables += [(table, copy.copy(table)) for table in tables]
        return False

    def on_tensor_read(self, x: Any, name: str) -> None:
        if (storage := x._instance_dict.get("_storage")) is None:
            self.made.add(id(x))
        elif id(x) not in self.made and id(x) not in self._tensors and self._is_older(storage):
            self._tensors[id(x)] = x, dict(x._instance_dict)
            with self.suspended():
                if not is_shared(storage) and storage not in self.values:  # shared memory is read by snapshots
                    self.values[storage], self._versions[storage] = storage.value, storage.version

    def on_tensor_write(self, x: Any, name: str, value: Any) -> None:
        self.on_tensor_read(x, name)
        if name == "_grad" and value is not None:
            self.on_tensor_read(value, name)

    def _is_older(self, storage: Storage) -> bool:
        """A tensor that is not in `made` may still be new, if it was made while the tracer was suspended."""
        return storage in self.values or storage.shared is not None or storage.value.serial < self.start

    def on_shared_write(self, storage: Storage) -> None:
        if is_shared(storage):
            raise RuntimeError(f"export: the function writes to memory that an array shares. {KEEP_STATE_OUTSIDE}")

    def give_up(self, reason: str) -> None:
        raise RuntimeError(f"export: the function needs its Python, because {reason}. {KEEP_STATE_OUTSIDE}")

    def draw(self, action: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        if not isinstance(getattr(action, "__self__", None), Generator):
            raise RuntimeError(f"export: the function steps an optimizer. {KEEP_STATE_OUTSIDE}")
        raise NotImplementedError(
            "export: the function draws random numbers, which would be the same in every run. For dropout, call "
            "eval() on the model. Otherwise take the noise as an input."
        )

    def _refuse_writes(self) -> None:
        for x, before in self._tensors.values():
            storage, spec = before["_storage"], before["_spec"]
            is_rebound = any(
                x._instance_dict.get(name) is not before.get(name) for name in ("_storage", "_chain", "_grad")
            )
            if is_rebound or (storage in self.values and storage.value is not self.values[storage]):
                raise RuntimeError(
                    f"export: the function writes to a tensor from outside it ({spec.dtype.name}{list(spec.shape)}) "
                    f"or to its grad, and an exported model keeps no state. {KEEP_STATE_OUTSIDE} For batch norm, "
                    "call eval() on the model."
                )

    def _restore(self) -> None:
        for storage, value in self.values.items():
            storage.value, storage.version = value, self._versions[storage]
        for x, before in self._tensors.values():
            x._instance_dict.update(before)
            for name in x._instance_dict.keys() - before.keys():
                del x._instance_dict[name]
        for table, before in reversed(self._tables):
            if _identities(table) != _identities(before):
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(before)


def _identities(table: Any) -> list[int]:
    return list(map(id, [*table, *table.values()] if isinstance(table, dict) else table))
