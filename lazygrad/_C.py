"""The switches for `__torch_function__`, where PyTorch keeps them."""

from lazygrad.core.overriding.protocol import DisableTorchFunction, DisableTorchFunctionSubclass, active_modes, state
from lazygrad.core.overriding.protocol import disabled_handler as _disabled_torch_function_impl
from lazygrad.tensors.tensor import Tensor as TensorBase

__all__ = ["DisableTorchFunction", "DisableTorchFunctionSubclass", "TensorBase", "_disabled_torch_function_impl"]

_TensorBase, _TensorMeta = TensorBase, type(TensorBase)


def _is_torch_function_enabled() -> bool:
    return state.subclasses_enabled


def _is_torch_function_mode_enabled() -> bool:
    return bool(active_modes())


def _len_torch_function_stack() -> int:
    return len(state.modes)
