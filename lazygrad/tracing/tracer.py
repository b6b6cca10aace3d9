"""jit's tracer, which notes what one run of a function uses from outside and does to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing import writes
from lazygrad.core.aliasing.views import whole
from lazygrad.core.base import Edge, Storage, TensorBase
from lazygrad.core.gradients.backward import leads_to, nodes_behind
from lazygrad.core.overriding.protocol import has_handler
from lazygrad.core.tracer import Tracer, Watched
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.settings import Numerics, settings
from lazygrad.tracing.guards import Guards
from lazygrad.tracing.monitor import CallMonitor
from lazygrad.tracing.numbers import TracedNumber, plain
from lazygrad.tracing.reads import MAX_BYTES
from lazygrad.tracing.snapshots import SnapshotStorage, is_shared, traced_snapshot
from lazygrad.tracing.sources import CANNOT_CROSS, JitBoundary, Source, base_of, proxy_of

# A feed runs at the start of each replay. From the call's tensors and number arguments it gives numbers for the plan,
# such as a random key or a learning rate. One that only repeats a side effect gives none.
Feed = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


class Start(NamedTuple):
    """A storage as the function found it. The value is named by its serial, since a reference would keep it alive."""

    serial: int
    version: int


class JitTracer(Tracer):
    """Collects the sources, guards and feeds of one call, from which `ReplayBuilder` makes a replay."""

    why_unreadable = (
        "jit: a tensor's values cannot be read inside a jitted function, whose Python does not run again. That "
        "includes item(), printing, `if tensor:`, a move to another device and a shape that depends on data. "
        "Return the tensor and read it outside, or choose with `where`."
    )

    def __init__(self, numbers: Sequence[Any]) -> None:
        """`numbers` are the call's number arguments, with a `TracedNumber` for each that a replay may change."""
        self.start = next_serial()
        self.guards = Guards()
        self.monitor: CallMonitor | None = None  # while the function runs
        self.refusal: str | None = None  # why the trace cannot be replayed
        self.has_given_up = False
        self.sources: dict[int, Source] = {}  # by the id of the tensor's `_instance_dict`
        self.made: dict[int, ref[Any]] = {}  # by the tensor's id, which no older tensor can have
        self.uploads: set[int] = set()  # the serials of the values that the function made from data on the host
        self.storages: dict[Storage, Start] = {}  # of the sources
        self.earlier: dict[Storage, Lazy] = {}  # their values before the trace
        self.written: list[Storage] = []  # those that the function wrote to, once the sources are restored
        self.pinned: set[Storage] = set()  # those of the tensors whose offsets Python has read
        self.snapshots: dict[Storage, SnapshotStorage] = {}  # that stand for the sources' shared storages
        self.batches: list[SnapshotStorage] = []  # that stand for arguments which are parts of shared storages
        self.changed_settings: set[tuple[int, str | None]] = set()  # a group's id and a key, or None for all keys
        self.numerics: set[Numerics] = set()  # the TF32 and determinism settings under which it asked for a flush
        self.asked: set[Source] = set()  # the sources with history among the `inputs` of a gradient
        self.unrelated: dict[Source, set[Source]] = {}  # for a source that a gradient reached, its other `inputs`
        self.numbers = numbers
        self.feeds: list[Feed | Source] = []  # a source stands for the offsets of its views
        # The number arguments, and then what the feeds gave. A plan's numbers are found in this list by identity.
        self.fed: list[Any] = [x.operand if type(x) is TracedNumber else None for x in numbers]

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def give_up(self, reason: str) -> None:
        self.refuse(reason)
        self.has_given_up, self.is_listening, recorder.thread.tape.trace = True, False, None
        self.release()

    def guard(self, reader: Callable[[], Any], value: Any) -> None:
        self.guards.require(reader, value)

    def on_flush(self) -> None:
        self.numerics.add(settings.numerics)

    def on_upload(self, value: Lazy) -> None:
        self.uploads.add(value.serial)

    def on_attribute(self, owner: Watched, name: str, is_own: bool, frame: FrameType) -> bool:
        is_older = (is_own or not owner._is_guarded_whole) and self.guards.watch(owner)
        if self.monitor is not None and self.guards.watched.get(id(owner), True) is not None:
            self.monitor.on_lookup(owner, name, is_own and is_older, frame)
        return is_own and is_older

    def on_member(self, owner: Watched, name: str, frame: FrameType) -> None:
        if self.guards.watch(owner) and self.monitor is not None:
            self.monitor.on_member(owner, name, frame)

    def on_setting_read(self, group: dict[str, Any], name: str) -> None:
        changed = self.changed_settings
        if (id(group), name) in changed or ((id(group), None) in changed and name != "params"):
            self.refuse(f"it read the setting {name} after changing it")
        self.guards.require_item(group, name)

    def on_setting_write(self, group: dict[str, Any], name: str) -> None:
        self.changed_settings.add((id(group), name))

    def on_scheduler_step(self, scheduler: Any) -> None:
        with self.suspended():
            self.changed_settings.update((id(group), None) for group in scheduler.optimizer.param_groups)
            self.guards.stepped.append(scheduler)

    def on_shared_write(self, storage: Storage) -> None:
        if is_shared(storage):
            self.give_up("it writes to shared memory")

    def snapshot_batch(self, part: Any) -> SnapshotStorage:
        self.batches.append(storage := traced_snapshot(part))
        return storage

    def release(self) -> None:
        """Point the tensors that use snapshots of shared memory back at the memory itself."""
        real = {storage: original for original, storage in self.snapshots.items()}
        for x in [*self.living(), *(source.tensor for source in self.sources.values())] if real else ():
            if (storage := x._instance_dict.get("_storage")) in real:
                x._storage, x._viewed = real[storage], None
        for snapshot in [*real, *self.batches]:
            if type(snapshot) is SnapshotStorage:
                self.storages.pop(snapshot, None)
                snapshot.release()

    def take_arguments(self, arguments: Sequence[Any]) -> list[Any]:
        """Proxies for the function. They tell an argument from a global that is the same tensor in this call."""
        sources = [self._add(x, proxy_of(x)) for x in arguments]
        return [self._join_base(source).tensor for source in sources]

    def source_of(self, x: Any) -> Source | None:
        """The tensor's source, which is added at its first use. None for a tensor that the function made."""
        source = self.sources.get(id(x._instance_dict))
        if source is not None:
            if x is not source.tensor:
                source.captured = x
            return source
        if "_storage" not in x._instance_dict:
            self.made[id(x)] = ref(x)
        if id(x) in self.made:
            return None
        if any(x is storage.owner for storage in (*self.snapshots.values(), *self.batches)):
            self.refuse("it asked for the storage of a tensor over shared memory")
            return None
        with self.suspended():
            is_data_set = is_shared(storage := x._storage) and storage.spec.nbytes > MAX_BYTES and not storage.is_state
        if is_data_set:
            self.give_up("it reads a large tensor over shared memory, which is no argument")
        elif storage.is_indirect:
            self.give_up("it uses a tensor that stands for another, as after `resize_` or a transform")
        elif x._instance_dict["_spec"].device == recorder.META:
            self.give_up("it uses a tensor on the meta device")
        return None if self.has_given_up else self._join_base(self._add(x, x))

    def on_tensor_read(self, x: Any, name: str) -> Any:
        if (source := self.source_of(x)) is None:
            return None
        if name == "_grad":
            self._read_gradient(source)
        elif name == "_result_of" and x is not source.tensor and source.is_leaf:
            return source.tensor  # an argument that the function also reaches by another route is one leaf
        return None

    def _read_gradient(self, source: Source) -> None:
        """A `grad` that the function reads before setting it is a source too, which each replay looks up anew."""
        if source.had_grad is None and not source.grad_is_written:
            gradient = source.tensor._instance_dict.get("_grad")
            source.had_grad = gradient is not None
            if gradient is not None and id(gradient._instance_dict) in self.sources:
                self.refuse("it reached a gradient by two routes")
            elif gradient is not None:
                self._add(gradient, gradient).gradient_of = source

    def on_tensor_write(self, x: Any, name: str, value: Any) -> None:
        source = self.source_of(x)
        if name == "_grad" and source is not None:
            source.grad_is_written = True
        if name == "_grad" and value is not None:
            self.source_of(value)

    def on_gradient(self, roots: Sequence[Edge], inputs: Sequence[Any]) -> None:
        """Raise if the gradient would have to pass from one source to another, through history from outside."""
        with self.suspended():
            found = [self.sources.get(id(x._instance_dict)) for x in inputs]
            asked = {x for x in found if x is not None and x.tensor._result_of is x.boundary}
            behind = set(nodes_behind(roots))
            for source in self.sources.values():
                if source.boundary is not None and source.boundary[0] in behind:
                    self._stop_at(source, source.boundary[0], asked)

    def _stop_at(self, source: Source, boundary: JitBoundary, asked: set[Source]) -> None:
        if others := asked - {source}:
            if leads_to(boundary.edges, [x.history or x.original for x in others]):
                raise RuntimeError(CANNOT_CROSS)
            self.unrelated.setdefault(source, set()).update(others)
        if source in asked:
            self.asked.add(source)
            if source.hooks:
                self.refuse("it asked for the gradient of an earlier result that has hooks")
                if source.tensor._retains_grad:
                    source.tensor.retain_grad()  # the hook that it has is for the history outside

    def _add(self, original: Any, x: Any) -> Source:
        """Make `x` a source. Its storage gets a computed value of its own, by which the plan's input is known."""
        with writes.lock, self.suspended():
            if is_shared(storage := x._storage):
                if storage not in self.snapshots:
                    self.snapshots[storage] = traced_snapshot(whole(storage))
                storage = self.snapshots[storage]
            source = self.sources[id(x._instance_dict)] = Source(
                original, x, self.earlier.setdefault(storage, storage.value)
            )
            x._storage = source.storage = storage
            self.made.pop(id(x), None)  # a proxy may have the identity of a tensor that has died
            x._chain, x._result_of, x._history_base, x._viewed = source.traced_chain, source.boundary, None, None
            if source.chain:
                self._feed(source, [offset for _, offsets in x._chain for offset in offsets])
            if has_handler(type(x)):
                self.refuse(f"it uses a {type(x).__name__}, whose __torch_function__ no replay would call")
            if self.monitor is not None and source.is_leaf and x is original:
                self.monitor.reads.watch_hooks(x)
            if storage not in self.storages:
                recorder.compute([deferred_checks.verified(storage.value)], extra_outputs=False)
                storage.value = Lazy.holding(storage.value.spec, storage.value.buffer)
                self.storages[storage] = Start(storage.value.serial, storage.version)
        return source

    def _join_base(self, view: Source) -> Source:
        """A write to a view changes the history of its base and of the base's other views, so the base is a source."""
        if view.base is not None:
            with self.suspended():
                view.view_of = self.sources.get(id(view.base._instance_dict))
                if view.view_of is None:
                    view.view_of = self._join_base(self._add(view.base, proxy_of(view.base)))
                    view.brought_base = True
                if view.boundary is not None and view.storage.value.serial == self.storages[view.storage].serial:
                    view.tensor._value()  # until a write, it keeps its own history, which may have hooks
                view.tensor._history_base = view.view_of.tensor
        return view

    def on_offset_read(self, x: Any) -> None:
        """A replay must then have the same offsets."""
        offsets = {id(offset) for _, numbers in x._chain for offset in numbers}
        for number in self.numbers:
            if type(number) is TracedNumber and id(number.operand) in offsets:
                number.use()
        self.pinned.add(x._storage)
        for source in self.sources.values():
            if source.storage is x._storage and source.chain:
                views = tuple([(step, tuple(numbers)) for step, numbers in source.chain])
                source.metadata = source.metadata._replace(views=views, has_offsets=True)

    def repeat(self, action: Callable[..., Any], *arguments: Any) -> None:
        places = {id(x): place for place, x in enumerate(self.numbers) if type(x) is TracedNumber}
        picks = [(position, places[id(x)]) for position, x in enumerate(arguments) if id(x) in places]
        given = list(arguments)

        def again(tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[()]:
            for position, place in picks:
                given[position] = numbers[place]
            action(*given)
            return ()

        if any(isinstance(x, TensorBase) for x in arguments):
            self.refuse("it handed a tensor to an optimizer's settings or to a scheduler")
        self._run(again, list(map(plain, self.numbers)))
        self._feed(again, ())

    def draw(self, action: Callable[[], Sequence[Any]]) -> list[Any]:
        def again(tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
            return action()

        # They are found in `fed` by identity, so each must be an object of its own.
        operands = [x if x is None else type(x)(x * 1) for x in self._run(again, ())]
        self._feed(again, operands)
        return operands

    def _run(self, feed: Feed, numbers: Sequence[Any]) -> Sequence[Any]:
        recent = recorder.thread.tape.recent
        count = len(recent)
        with self.suspended():
            operands = feed((), numbers)
        if len(recent) != count:
            self.refuse("a scheduler computed with tensors")
        return operands

    def _feed(self, feed: Feed | Source, operands: Sequence[Any]) -> None:
        self.feeds.append(feed)
        self.fed += operands

    def living(self) -> list[Any]:
        """The tensors that the function made, and that something still holds."""
        return [x for reference in self.made.values() if (x := reference()) is not None]

    def original_of(self, x: Any) -> Any:
        """The tensor itself, unless it is the proxy of a source."""
        source = None if x is None else self.sources.get(id(x._instance_dict))
        return x if source is None else source.original

    def restore_sources(self) -> None:
        """Undo `_add`. A storage that was only read gets its very value back, or its views would see a write."""
        with writes.lock:
            for storage, (serial, _) in self.storages.items():
                if storage.value.serial == serial:
                    storage.value = self.earlier[storage]
                else:
                    self.written.append(storage)
        for source in self.sources.values():
            storage = source.storage
            source.restore(storage not in self.storages or storage.value is not self.earlier[storage])
        self.earlier.clear()
        for x in self.living():
            x._viewed = None
        for x in [*self.living(), *(source.tensor for source in self.sources.values())]:
            x._history_base = self.original_of(base_of(x))
