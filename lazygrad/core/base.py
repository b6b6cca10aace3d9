"""What a tensor is made of: a shared storage, a chain of views of it, and a place in gradient history."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import ref

from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Size, Spec
from lazygrad.engine.recorder import record, thread
from lazygrad.graph.dtypes import DType

if TYPE_CHECKING:
    from lazygrad.core.gradients.history import Node
    from lazygrad.tensors.tensor import Tensor as Tensor

# Where a gradient goes: to `(node, position of its result)`, to a leaf tensor, or nowhere. Every call makes such a
# pair, and a named tuple takes several times as long to make.
Edge: TypeAlias = "tuple[Node, int] | Tensor | None"


class _Mode(threading.local):
    grad = True
    inference = False
    observer: Any = None  # in anomaly mode, an object that is told of each node that is recorded or pulled
    saved_hooks: Any = None  # the innermost `SavedHooks`, which pack what history saves
    tracked: list[ref[Tensor]] | None = None  # in a checkpoint or `func.grad`, the tensors that have got a history
    as_if_recorded = False  # PyTorch would record this backward pass, so rules take their create_graph form
    scope: Any = None  # the `Scope` of the innermost `func` derivative whose function is running
    levels: tuple[Any, ...] = ()  # the transforms that are running, such as `vmap`, outermost first


mode = _Mode()
inferring: set[int] = set()  # the threads in inference mode. While it is empty, `wrap` skips the slower `mode`.
tracking: list[int] = []  # the same shortcut for `mode.tracked`: an item for each block that has set it
INFERENCE = -(1 << 62)  # the first version of a storage that inference mode made


class Storage:
    """The storage that a tensor shares with its views. A write points it at a new value; readers keep the old."""

    __slots__ = ("value", "version", "strides", "shared", "is_state", "owner", "__weakref__")

    owner: Any  # only a subclass sets it
    yields_to_sharing = False  # whether a subclass may be turned into a shared storage, and so lose its own behaviour
    is_indirect = False  # whether its value follows from another storage's, so that a trace cannot stand in for it

    def __init__(self, value: Lazy) -> None:
        self.value = value
        self.version = 0
        self.strides: tuple[int, ...] | None = None  # those that PyTorch would give the value; None is row-major
        self.shared: Any = None  # a `Sharing`, while other libraries or processes can reach its memory
        self.is_state = False  # whether it belongs to a parameter or a buffer

    @property
    def spec(self) -> Spec:
        return self.value.spec

    @property
    def backing(self) -> Storage:
        """Itself, or for the input of a transform the storage that its reads and writes go to."""
        return self

    def check_resizable(self) -> None:
        """Raises if others can see the memory."""

    def check_changeable(self) -> None:
        """Raises if its tensor is a passing copy, on which other `data` or a gradient would be lost."""


value_slot: Any = vars(Storage)["value"]  # for the subclasses, whose property of that name hides it


class OwnVersion:
    """A `_version` that is not the storage's, as that of `x.data` and its views. `version += it` counts here.

    That leaves `version` as it is, unless `is_checked`: gradients must then notice the write, as for `x` after
    `x.data = y`, which keeps its count.
    """

    _is_replayed = False

    def __init__(self, count: int = 0, is_checked: bool = False) -> None:
        self._count, self.is_checked = count, is_checked

    @property
    def known_count(self) -> int | None:
        return None if self._is_replayed else self._count

    @property
    def count(self) -> int:
        if self._is_replayed:
            raise NotImplementedError(
                "_version is not supported for a tensor from `.data` that a jitted function writes to"
            )
        return self._count

    def add_one(self) -> None:
        self._count += 1
        self._is_replayed |= thread.tape.trace is not None  # a replay repeats the write, and does not count it here

    def __radd__(self, version: int) -> int:
        self.add_one()
        return version + self.is_checked


class Unrecorded(NamedTuple):
    """The `_viewed` that the pieces of one `split` share. Each records its last step when its value is first needed."""

    seen: Lazy  # the storage's value
    value: None
    source: Lazy  # the value that was split


class TensorBase:
    """The state of `Tensor`. The defaults stand on the class, so that making a tensor sets two attributes."""

    tensor_type: type[Tensor]
    sparse_type: Any
    _instance_dict: dict[str, Any]  # what `__dict__` would be, had `Tensor` not hidden these fields from it

    _storage: Storage
    _spec: Spec
    _chain: ViewChain = ()
    _viewed: tuple[Lazy, Lazy] | Unrecorded | None = None  # the storage's value, and this view of it
    _history_base: Tensor | None = None  # the tensor whose history a write to this view changes
    _history_version: int | None = None  # of a view taken with history on: the `_version` for which that history holds
    # A view taken with history off has a weak reference in its place. It requires grad if that tensor does, and
    # a gradient that reaches it is dropped.
    _cut_from: Callable[[], Tensor | None] | None = None
    _cut_base: ref[Tensor] | None = None  # the base of a view that is a leaf, or has a history of its own
    _base_of: Callable[[Tensor], Tensor | None] | None = None  # for `_base`: see `aliasing/hidden_bases.py`
    _wants_gradient = False
    _result_of: tuple[Node, int] | None = None
    _counts_writes: bool | OwnVersion = True  # each write adds it to the storage's version
    _tied_version: int | None = None  # of a `tied_view`: the storage's version for which its history holds
    _grad: Tensor | None = None
    _leaf_hooks: dict[Any, Any] | None = None  # of a leaf, on its gradient
    _after_hooks: dict[Any, Any] | None = None  # of a leaf, called once its `grad` is updated
    _retains_grad = False
    _entries: Any = None  # of a sparse tensor, which has no storage: its values, as a dense tensor

    @property
    def shape(self) -> Size:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    def _value(self) -> Lazy:
        storage, viewed = self._storage, self._viewed
        if not self._chain:
            return storage.value
        if (shared := storage.shared) is not None:
            return shared.take(self)
        if viewed is None or viewed[0] is not storage.value:
            return self._replay()
        return viewed[1] or self._record_piece(viewed)  # type: ignore[arg-type]

    def _record_piece(self, unrecorded: Unrecorded) -> Lazy:
        assert self._chain
        (value,) = record(self._chain.traced_op, (unrecorded.source,), self._chain.numbers, thread.tape.site)
        self._viewed = (unrecorded.seen, value)
        return value

    def _edge(self) -> Edge:
        if self._history_base is not None:  # a write to the base gives its views a new history
            if (shared := self._storage.shared) is not None:
                shared.renew_history(self)
            elif (viewed := self._viewed) is None or viewed[0] is not self._storage.value:
                self._value()
            if self._result_of is None and self._history_base._wants_gradient:
                self._catch_up()
        elif self._tied_version is not None:
            self._value()
        elif self._cut_base is not None:
            self._catch_up()
        if not self._wants_gradient:
            return None
        return self if self._result_of is None else self._result_of  # type: ignore[return-value]

    def _replay(self) -> Lazy:
        raise NotImplementedError  # renewal.Aliasing has it

    def _catch_up(self) -> None:
        raise NotImplementedError  # and this


TensorBase._instance_dict = vars(TensorBase)["__dict__"]

if not TYPE_CHECKING:
    # The layers below `tensors/` import this name for their annotations. Type checkers see the full class.
    Tensor = TensorBase


def stored_part(x: Tensor) -> Tensor:
    """`x`, or its values if it is sparse."""
    return x if x._entries is None else x._entries


def note_history(x: Any) -> None:
    """Tell a checkpoint of a tensor that has got a history other than from a composite."""
    if mode.tracked is not None:
        mode.tracked.append(ref(x))


_new = object.__new__
set_field = object.__setattr__  # for hot loops over parameters, whose class checks other assignments


def wrap(value: Lazy, edge: tuple[Node, int] | None = None) -> Tensor:
    """A new tensor with storage of its own."""
    tensor = _new(TensorBase.tensor_type)
    tensor._storage = storage = _new(Storage)  # its `__init__` would double the cost of this function
    storage.value, storage.is_state = value, False
    storage.version = INFERENCE if inferring and mode.inference else 0
    storage.strides = storage.shared = None
    tensor._spec = value.spec
    if edge is not None:
        tensor._result_of, tensor._wants_gradient = edge, True
        if tracking:
            note_history(tensor)
    return tensor
