"""Switches that read back, and questions about the framework."""

import torch
from cases import case
from torch import nn
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils import _pytree as pytree


def inside(context, probe):
    with context:
        during = probe()
    return during, probe()


@case
def attention_kernels():
    def enabled():
        return cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled()

    results = [inside(sdpa_kernel(SDPBackend.MATH), enabled), inside(cuda.sdp_kernel(enable_math=False), enabled)]
    cuda.enable_flash_sdp(False)
    return results, enabled()


@case
def switches():
    torch.set_num_interop_threads(3)
    torch.use_deterministic_algorithms(True, warn_only=True)
    return (
        inside(cudnn.flags(True, True, 10, True), lambda: (cudnn.benchmark, cudnn.deterministic)),
        inside(torch.cpu.amp.autocast(cache_enabled=False), torch.is_autocast_cache_enabled),
        (torch.is_deterministic_algorithms_warn_only_enabled(), torch.get_deterministic_debug_mode()),
        (torch.get_num_interop_threads(), torch.backends.mha.get_fastpath_enabled()),
    )


@case
def classes():
    layers = nn.Linear(1, 1), nn.MultiheadAttention(1, 1).out_proj
    return (
        [isinstance(x, NonDynamicallyQuantizableLinear) for x in layers],
        [isinstance(pytree.tree_structure(x), pytree.LeafSpec) for x in (1, [1])],
        list(torch.compiler.disable(layers[0]).state_dict()),
    )


@case
def handlers_get_the_names_that_only_torch_has():
    class Named(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(1).as_subclass(Named)
    return torch.abs_(x) is torch.abs_, x.abs_() is torch.abs_, torch._foreach_add([x], 1) is torch._foreach_add
