"""Transforms of functions: `vmap`, and derivatives in forward and reverse mode. They nest freely."""

from lazygrad.autograd.transforms.derivatives import grad, grad_and_value, jvp, linearize, vjp
from lazygrad.autograd.transforms.jacobians import hessian, jacfwd, jacrev
from lazygrad.autograd.transforms.mapping import vmap
from lazygrad.func.modules import replace_all_batch_norm_modules_, stack_module_state
from lazygrad.nn.utils.stateless import functional_call

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "linearize",
    "replace_all_batch_norm_modules_", "stack_module_state", "vjp", "vmap",
]  # fmt: skip
