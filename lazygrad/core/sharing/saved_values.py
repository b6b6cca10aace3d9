"""What a gradient reads of a saved tensor whose memory was shared, and so may have changed with no new version."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lazygrad.core.base import Storage, TensorBase
from lazygrad.core.physical import suspended
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.record import known
from lazygrad.runtime.host_memory import Segment, same_bytes

if TYPE_CHECKING:
    from lazygrad.core.aliasing.view_chain import ViewChain
    from lazygrad.core.gradients.history import GradNode
    from lazygrad.engine.record.lazy import Lazy

# Their gradients read the very operands that PyTorch's read. Of others, PyTorch may have saved a result or a copy.
_READING_OPERANDS = frozenset(
    ["abs", "addmm", "bmm", "conv1d", "conv2d", "conv3d", "cos", "dot", "linear", "log", "matmul", "mm", "mul", "mv"]
    + ["sin"]
)


def current_value(saved: Lazy, storage: Storage, chain: ViewChain) -> Lazy:
    """What the tensor that had the value `saved` holds now."""
    x = object.__new__(TensorBase.tensor_type)
    x._storage, x._spec, x._chain = storage, saved.spec, chain
    with suspended():
        return x._value()


def has_changed(saved: Lazy, storage: Storage, chain: ViewChain) -> bool:
    """Whether that tensor holds other bits now. A traced function cannot write to arrays, and cannot read values."""
    if is_tracing() or (now := current_value(saved, storage, chain)) is saved:
        return False
    return not same_bytes(
        *(recorder.download(x) if (array := known.contents(x)) is None else array for x in (saved, now))
    )


def value_for_gradient(node: GradNode, saved: Lazy, storage: Storage, chain: ViewChain) -> Lazy:
    """The values as they are now, as in PyTorch. It raises if they have changed and PyTorch may not see that."""
    operation, shared = node.traced_op, storage.shared
    reads_operand = operation.name in _READING_OPERANDS or (operation.name == "pow" and node.needs == (True,))
    may_be_copied = node.is_rematerialized or len(saved.spec.shape) >= operation.writable_rank
    is_racing = storage.is_state and shared is not None and isinstance(shared.memory, Segment)  # as in Hogwild
    if ((reads_operand and not may_be_copied) or is_racing) and not is_tracing():
        return current_value(saved, storage, chain)
    if not has_changed(saved, storage, chain):
        return saved
    raise NotImplementedError(
        f"a tensor of shape {tuple(saved.spec.shape)} that the gradient of {operation.name} needs has been modified "
        "through shared memory, such as a NumPy array, since the forward pass. Pass a clone to the operation, or "
        "write after backward."
    )
