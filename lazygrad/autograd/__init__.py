"""Differentiation, as programs ask for it."""

from lazygrad.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from lazygrad.autograd.gradient import grad
from lazygrad.tensors.gradients import backward

__all__ = ["backward", "enable_grad", "grad", "inference_mode", "no_grad", "set_grad_enabled"]
