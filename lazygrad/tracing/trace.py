"""One run of a function's Python, in which nothing is computed and everything from outside is noted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any
from weakref import ref

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing import writes
from lazygrad.core.aliasing.view_chain import chain_of
from lazygrad.core.aliasing.views import whole
from lazygrad.core.base import Edge, Storage, TensorBase
from lazygrad.core.composite import ChangingInt
from lazygrad.core.gradients.backward import leads_to, nodes_behind
from lazygrad.core.layout.strides import Forwarding
from lazygrad.core.overriding.protocol import has_handler
from lazygrad.core.tracer import Tracer, Watched
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.settings import Numerics, settings
from lazygrad.tracing.borrowing import Borrowed, borrow, is_shared
from lazygrad.tracing.boundary import CANNOT_CROSS, JitBoundary, hooks_on, past_of
from lazygrad.tracing.follower import Follower
from lazygrad.tracing.guards import Guards
from lazygrad.tracing.numbers import TracedNumber
from lazygrad.tracing.reads import MAX_BYTES

# From the tensors and the number arguments of a call, some of the numbers that its plan takes.
Feed = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def is_cut(x: Any) -> bool:
    """Whether it is a leaf that requires grad only as a view of a tensor that does."""
    return x._cut_from is not None and x._requires_grad and x._result_of is None


def kind_of(x: Any, with_offsets: bool = False) -> tuple[Any, ...]:
    """All that a trace can depend on in a tensor, but for its values, and usually the offsets of its views."""
    views = tuple([(step, tuple(offsets)) if with_offsets else step for step, offsets in x._chain])
    storage = x._storage
    return storage.spec, x._requires_grad, views, x._result_of is None, storage.strides, is_cut(x), with_offsets


def base_of(x: Any) -> Any:
    """None too if the base has since been given other storage."""
    base = x._base
    return base if base is not None and base._storage is x._storage else None


def twin_of(x: Any) -> Any:
    """Another object with the very same state."""
    twin = object.__new__(type(x))
    twin.__dict__ = x.__dict__
    return twin


class Source:
    """A tensor that is older than the trace, as the function found it."""

    index: int  # among the tensors of a replay

    def __init__(self, original: Any, tensor: Any, stored: Lazy) -> None:
        self.original, self.tensor, self.kind = original, tensor, kind_of(tensor)
        self.storage, self.chain, self.history, self.base = (
            tensor._storage,
            tensor._chain,
            tensor._result_of,
            base_of(tensor),
        )
        self.own_storage = self.storage  # which is another only if that stands for shared memory
        self.is_leaf = tensor._requires_grad and self.history is None
        # A view whose storage has been written since it was last read is about to get a new history.
        self.viewed = tensor._viewed if tensor._viewed and tensor._viewed[0] is stored else None
        self.hooks = hooks_on(self.history) if self.base is None or self.viewed else None
        self.captured: Any = None  # an argument or a base, if the function also reaches it by another route
        self.view_of: Source | None = None
        self.brought_base = False  # which was no source before
        self.gradient_of: Source | None = None
        self.had_grad: bool | None = None  # if the function looked before it wrote
        self.grad_is_written = False
        self.border = None if self.history is None else (JitBoundary(past_of(tensor, self.base)), 0)
        if self.border is not None and self.hooks:
            self.border[0].hooks = {0: dict(self.hooks)}
        self.traced_chain = chain_of((step, tuple(map(ChangingInt, offsets))) for step, offsets in self.chain)

    @property
    def is_captured(self) -> bool:
        """Whether every replay has this very tensor."""
        return self.tensor is self.original and self.gradient_of is None

    @property
    def is_plain(self) -> bool:
        """Whether it is a whole row-major tensor with no history, which takes fewer checks."""
        return not self.chain and self.history is None and self.kind[4] is None

    @property
    def is_same_view(self) -> bool:
        storage = self.tensor._storage
        return (storage is self.storage or storage is self.own_storage) and self.tensor._chain is self.traced_chain

    @property
    def is_unchanged(self) -> bool:
        x = self.tensor
        if self.view_of is not None:  # its history follows from its base's
            return self.is_same_view and x._base is self.view_of.tensor
        is_as_tracked = x._requires_grad == self.kind[1] and is_cut(x) == self.kind[5]
        return self.is_same_view and x._result_of is self.border and is_as_tracked

    def restore(self, is_written: bool) -> None:
        x = self.tensor
        x._viewed = self.viewed if self.is_unchanged and not is_written else None
        self.viewed = None  # which would keep the cell's old value from being overwritten
        if self.is_unchanged:
            x._result_of, x._requires_grad, x._base = self.history, self.kind[1], self.base
        elif x._result_of is self.border:
            x._result_of = self.history
        if self.is_same_view:
            x._chain = self.chain


class Trace(Tracer):
    why_unreadable = (
        "jit: a tensor's values cannot be read inside a jitted function, whose Python does not run again. That "
        "includes item(), printing, `if tensor:`, a move to another device and a shape that depends on data. "
        "Return the tensor and read it outside, or choose with `where`."
    )

    def __init__(self, numbers: Sequence[Any]) -> None:
        self.start = next_serial()
        self.guards = Guards()
        self.follower: Follower | None = None  # while the function runs
        self.refusal: str | None = None  # why it cannot be replayed
        self.sources: dict[int, Source] = {}  # by the identity of the tensor's dictionary
        self.made: dict[int, ref[Any]] = {}  # by their own identity, which no older tensor can have
        self.storages: dict[Storage, tuple[int, int]] = {}  # of the sources: the first value's serial, and the version
        self.earlier: dict[Storage, Lazy] = {}  # their values before the trace
        self.borrowed: dict[Storage, Borrowed] = {}  # for the shared cells of the sources
        self.batches: list[Borrowed] = []  # for parts of shared cells that are arguments
        self.has_given_up = False
        self.uploads: set[int] = set()
        self.pinned: set[Storage] = set()  # whose tensors' offsets Python has read
        self.written: list[Storage] = []  # known once the sources are restored
        self.moved: set[Any] = set()  # what repeated actions change, so that no guard can vouch for it afterwards
        self.numerics: set[Numerics] = set()  # under which the function has asked for pending work to run
        self.asked: set[Source] = set()  # the sources with history among the `inputs` of a gradient
        self.unrelated: dict[Source, set[Source]] = {}  # a source that a gradient reached, and its other inputs
        self.numbers = numbers
        self.feeds: list[Feed | Source] = []  # a source stands for the offsets of its views
        self.fed: list[Any] = [x.operand if type(x) is TracedNumber else None for x in numbers]

    def guard(self, reader: Callable[[], Any], value: Any) -> None:
        self.guards.require(reader, value)

    def on_flush(self) -> None:
        self.numerics.add(settings.numerics)

    def on_upload(self, value: Lazy) -> None:
        self.uploads.add(value.serial)

    def on_attribute(self, owner: Watched, name: str, is_own: bool, frame: FrameType) -> bool:
        is_older = (is_own or not owner._is_guarded_whole) and self.guards.watch(owner)
        if self.follower is not None and self.guards.watched.get(id(owner), True) is not None:
            self.follower.look_up(owner, name, is_own and is_older, frame)
        return is_own and is_older

    def on_setting_read(self, group: dict[str, Any], name: str) -> None:
        if (id(group), name) in self.moved or (id(group) in self.moved and name != "params"):
            self.refuse(f"it read the setting {name} after changing it")
        self.guards.require_item(group, name)

    def on_setting_write(self, group: dict[str, Any], name: str) -> None:
        self.moved.add((id(group), name))

    def on_scheduler_step(self, scheduler: Any) -> None:
        with self.suspended():
            self.moved.update(map(id, scheduler.optimizer.param_groups))
            self.guards.moved.append(scheduler)

    def on_tensor_read(self, x: Any, name: str) -> Any:
        if (source := self.meet(x)) is None:
            return None
        if name == "_grad":
            self.read_gradient(source)
        elif name == "_result_of" and x is not source.tensor and source.is_leaf:
            return source.tensor  # an argument that the function also reaches by another route is one leaf
        return None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def give_up(self, reason: str) -> None:
        """Let the rest of the call run as plain Python."""
        self.refuse(reason)
        self.has_given_up, self.is_listening, recorder.thread.tape.trace = True, False, None
        self.give_back()

    def on_shared_write(self, storage: Storage) -> None:
        """The function is about to write to a tensor that it has made over an array."""
        if is_shared(storage):
            self.give_up("it writes to shared memory")

    def borrow_batch(self, part: Any) -> Borrowed:
        self.batches.append(storage := borrow(part))
        return storage

    def give_back(self) -> None:
        """Put the tensors that are over snapshots of shared memory over the memory itself."""
        real = {storage: original for original, storage in self.borrowed.items()}
        for x in [*self.living(), *(source.tensor for source in self.sources.values())] if real else ():
            if (storage := vars(x).get("_storage")) in real:
                x._storage, x._viewed = real[storage], None
        for borrowed in [*real, *self.batches]:
            if type(borrowed) is Borrowed:
                self.storages.pop(borrowed, None)
                borrowed.give_back()

    def take_arguments(self, arguments: Sequence[Any]) -> list[Any]:
        """The function gets twins, which tell an argument from a global that happens to be it now."""
        sources = [self._add(x, twin_of(x)) for x in arguments]
        return [self._join_base(source).tensor for source in sources]

    def meet(self, x: Any) -> Source | None:
        """None for a tensor that the function made."""
        source = self.sources.get(id(x.__dict__))
        if source is not None:
            if x is not source.tensor:
                source.captured = x
            return source
        if "_storage" not in x.__dict__:
            self.made[id(x)] = ref(x)
        if id(x) in self.made:
            return None
        if any(x is storage.owner for storage in (*self.borrowed.values(), *self.batches)):
            self.refuse("it asked for the storage of a tensor over shared memory")
            return None
        with self.suspended():
            is_data_set = is_shared(storage := x._storage) and storage.spec.nbytes > MAX_BYTES and not storage.is_state
        if is_data_set:
            self.give_up("it reads a large tensor over shared memory, which is no argument")
        elif isinstance(storage, Forwarding):
            self.give_up("it uses a tensor whose storage has grown")
        return None if self.has_given_up else self._join_base(self._add(x, x))

    def read_gradient(self, source: Source) -> None:
        if source.had_grad is None and not source.grad_is_written:
            gradient = source.tensor.__dict__.get("_grad")
            source.had_grad = gradient is not None
            if gradient is not None and id(gradient.__dict__) in self.sources:
                self.refuse("it reached a gradient by two routes")
            elif gradient is not None:
                self._add(gradient, gradient).gradient_of = source

    def on_tensor_write(self, x: Any, name: str, value: Any) -> None:
        source = self.meet(x)
        if name == "_grad" and source is not None:
            source.grad_is_written = True
        if name == "_grad" and value is not None:
            self.meet(value)

    def on_gradient(self, roots: Sequence[Edge], inputs: Sequence[Any]) -> None:
        """A pass skips what does not lead to its inputs, and the borders hide that one source leads to another."""
        with self.suspended():
            found = [self.sources.get(id(x.__dict__)) for x in inputs]
            asked = {x for x in found if x is not None and x.tensor._result_of is x.border}
            behind = set(nodes_behind(roots))
            for source in self.sources.values():
                if source.border is not None and source.border[0] in behind:
                    self._stop_at(source, source.border[0], asked)

    def _stop_at(self, source: Source, border: JitBoundary, asked: set[Source]) -> None:
        if others := asked - {source}:
            if leads_to(border.edges, [x.history or x.original for x in others]):
                raise RuntimeError(CANNOT_CROSS)
            self.unrelated.setdefault(source, set()).update(others)
        if source in asked:
            self.asked.add(source)
            if source.hooks:
                self.refuse("it asked for the gradient of an earlier result that has hooks")
                if source.tensor._retains_grad:
                    source.tensor.retain_grad()  # the hook that it has is for the history outside

    def _add(self, original: Any, x: Any) -> Source:
        """Cut the tensor off from its past, and give its cell a value that no other cell has."""
        with writes.lock, self.suspended():
            if is_shared(storage := x._storage):
                storage = self.borrowed.get(storage) or self.borrowed.setdefault(storage, borrow(whole(storage)))
            source = self.sources[id(x.__dict__)] = Source(original, x, self.earlier.setdefault(storage, storage.value))
            x._storage = source.storage = storage
            self.made.pop(id(x), None)  # a twin may have the identity of a tensor that has died
            x._chain, x._result_of, x._base, x._viewed = source.traced_chain, source.border, None, None
            if source.chain:
                self._feed(source, [offset for _, offsets in x._chain for offset in offsets])
            if has_handler(type(x)):
                self.refuse(f"it uses a {type(x).__name__}, whose __torch_function__ no replay would call")
            if self.follower is not None and source.is_leaf and x is original:
                self.follower.reads.watch_hooks(x)
            if storage not in self.storages:
                recorder.compute([deferred_checks.verified(storage.value)], extra_outputs=False)
                storage.value = Lazy.holding(storage.value.spec, storage.value.buffer)
                self.storages[storage] = (storage.value.serial, storage.version)
        return source

    def _join_base(self, view: Source) -> Source:
        """A write to a view changes the history of its base and of the base's other views, so the base is a source."""
        if view.base is not None:
            with self.suspended():
                view.view_of = self.sources.get(id(view.base.__dict__))
                if view.view_of is None:
                    view.view_of = self._join_base(self._add(view.base, twin_of(view.base)))
                    view.brought_base = True
                if view.border is not None and view.storage.value.serial == self.storages[view.storage][0]:
                    view.tensor._value()  # until a write, it keeps its own history, which may have hooks
                view.tensor._base = view.view_of.tensor
        return view

    def on_offset_read(self, x: Any) -> None:
        """Python has read where a view starts, so a replay cannot take other offsets for it."""
        offsets = {id(offset) for _, numbers in x._chain for offset in numbers}
        for number in self.numbers:
            if type(number) is TracedNumber and id(number.operand) in offsets:
                number.use()
        self.pinned.add(x._storage)
        for source in self.sources.values():
            if source.storage is x._storage and source.chain:
                views = tuple([(step, tuple(numbers)) for step, numbers in source.chain])
                source.kind = (*source.kind[:2], views, *source.kind[3:-1], True)

    def repeat(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Do something to Python's state, now and at each replay."""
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
        self._run(again, [x.value if type(x) is TracedNumber else x for x in self.numbers])
        self._feed(again, ())

    def draw(self, action: Callable[[], Sequence[Any]]) -> list[Any]:
        """Operands that each replay asks for again. Floats, changing numbers and None may be among them."""

        def again(tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
            return action()

        # They are known by their identity, so each must be an object of its own.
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
        """The tensor itself, unless it is the twin of a source."""
        source = None if x is None else self.sources.get(id(x.__dict__))
        return x if source is None else source.original

    def restore_sources(self) -> None:
        """A cell that was only read gets its very value back, or its views would take that for a write."""
        with writes.lock:
            for storage, (serial, _) in self.storages.items():
                if storage.value.serial == serial:
                    storage.value = self.earlier[storage]
                else:
                    self.written.append(storage)
        for source in self.sources.values():
            source.restore(
                source.storage not in self.storages or source.storage.value is not self.earlier[source.storage]
            )
        self.earlier.clear()
        for x in self.living():
            x._viewed = None
        for x in [*self.living(), *(source.tensor for source in self.sources.values())]:
            x._base = self.original_of(base_of(x))
