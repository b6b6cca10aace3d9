"""Prepares modules for the transforms."""

from __future__ import annotations

from collections.abc import Sequence

from lazygrad.nn.modules.batchnorm import _BatchNorm
from lazygrad.nn.modules.module import Module
from lazygrad.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import tree_map


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, each stacked along a new first axis, for `vmap`."""
    if not models:
        raise RuntimeError("stack_module_state: expected at least one model")
    if len({type(x) for x in models}) > 1 or len({x.training for x in models}) > 1:
        raise RuntimeError("stack_module_state: the models must be of one class, and all in training or all in eval")

    def stacked(*parts: Tensor) -> Tensor:
        if len({x.requires_grad for x in parts}) > 1:
            raise RuntimeError("stack_module_state: a tensor must require grad in all of the models, or in none")
        return stack(parts).detach().requires_grad_(parts[0].requires_grad)

    return tree_map(stacked, *((dict(x.named_parameters()), dict(x.named_buffers())) for x in models))


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Turn off the running statistics of each batch norm, which `vmap` could not update."""
    for module in root.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
