"""Where each module of `torch` gets its names.

A source is a module, a dictionary of names, or an object such as `backends.cudnn`. In the tables, a string stands for
what it names, which is imported on first use.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
import typing
from types import ModuleType
from typing import Any

import lazygrad
from lazygrad.compat import accelerators, compiling
from lazygrad.compat.lacking import unusable
from lazygrad.compat.version import VERSION, TorchVersion

# These, and the modules inside them, are lazygrad's modules of the same names.
SHARED = """
    amp autograd backends cuda distributed distributions func linalg nn optim profiler random serialization special
    testing utils
""".split()  # noqa: SIM905

# Submodules that PyTorch imports with their parent, so that `import *` and `vars` show them.
EAGER = {
    "torch": ["amp", "autograd", "backends", "cuda", "distributed", "distributions", "linalg", "nn", "optim", "utils"],
    "torch.nn": ["functional", "init", "modules", "parameter", "utils"],
    "torch.optim": ["lr_scheduler"],
    "torch.utils": ["data"],
}

# PyTorch divides these packages into other files than lazygrad does. Each such file has all names of its package.
FILES = {
    "torch.amp": "autocast_mode grad_scaler",
    "torch.autograd": "anomaly_mode grad_mode variable",
    "torch.cuda": "memory random streams",
    "torch.cuda.amp": "autocast_mode grad_scaler",
    "torch.distributed": "distributed_c10d",
    "torch.distributed.fsdp": "api fully_sharded_data_parallel",
    "torch.distributions": """
        bernoulli beta binomial categorical cauchy chi2 dirichlet distribution exponential gamma geometric gumbel
        half_cauchy half_normal independent laplace log_normal mixture_same_family multinomial multivariate_normal
        negative_binomial normal one_hot_categorical poisson relaxed_bernoulli relaxed_categorical studentT
        transformed_distribution uniform
    """,
    "torch.nn.modules": """
        activation batchnorm channelshuffle container conv distance dropout flatten fold instancenorm linear loss module
        normalization padding pixelshuffle pooling rnn sparse transformer upsampling
    """,
    "torch.nn.parallel": "data_parallel distributed",
    "torch.nn.utils": "clip_grad convert_parameters init spectral_norm weight_norm",
    "torch.optim": "adadelta adagrad adam adamax adamw lbfgs nadam radam rmsprop sgd",
    "torch.utils.data": "dataloader dataset distributed sampler",
}

# Modules that exist for the sake of names that `unusable` describes, or that have some.
UNUSABLE = {
    "torch": """
        complex32 complex64 complex128 cfloat cdouble chalf float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
        float8_e8m0fnu uint16 uint32 uint64 qint8 qint32 quint8 sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc
        jagged SymInt SymFloat SymBool ScriptObject Storage TypedStorage UntypedStorage
    """,
    "torch.distributed.tensor": "DTensor Replicate Shard Partial Placement",
    "torch.distributed._tensor": "DTensor",
    "torch.distributed.device_mesh": "DeviceMesh init_device_mesh",
    "torch.distributed.nn": "all_reduce",
    "torch.distributed.nn.functional": "all_gather all_reduce",
    "torch.export": "export Dim ExportedProgram",
    "torch.fft": "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn",
    "torch.fx": "Graph GraphModule Node Proxy Tracer symbolic_trace",
    "torch.jit": "load save RecursiveScriptModule ScriptFunction TracedModule",
    "torch.nested": "nested_tensor as_nested_tensor",
    "torch.onnx": "export",
}

_COMPILING = ["lazygrad.compat.compiling"]
_SIZES = {f"_{kind}_{n}_t": int | tuple[int, ...] for kind in ("size", "ratio") for n in (*"123456", "any")}
_SIZES |= {f"_size_{n}_opt_t": int | None | tuple[int | None, ...] for n in (*"23", "any")}
_NO_OVERRIDES = dict.fromkeys(
    ["has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"], lambda *_: False
)

# What PyTorch has beyond lazygrad's modules. It comes before their names.
ADDED: dict[str, list[Any]] = {
    "torch": ["lazygrad.compat.root", "lazygrad.compat.foreach", {"Stream": accelerators.Stream}, "lazygrad"],
    "torch._C": [{"_log_api_usage_once": compiling._hint, "_get_tracing_state": compiling._hint}],
    "torch._dynamo": _COMPILING,
    "torch._dynamo.config": [compiling.config],
    "torch._inductor.config": [compiling.config],
    "torch.accelerator": [accelerators.ACCELERATOR],
    "torch.backends.cuda": [accelerators.CUDA_BACKEND, lazygrad.backends.cuda],
    "torch.backends.cudnn": [accelerators.CUDNN, lazygrad.backends.cudnn],
    **{f"torch.backends.{name}": [accelerators.ABSENT] for name in ("mps", "mkl", "mkldnn", "openmp", "opt_einsum")},
    "torch.compiler": _COMPILING,
    "torch.cpu": [accelerators.CPU],
    "torch.cuda": [accelerators.CUDA],
    "torch.cuda.nvtx": [accelerators.NVTX],
    "torch.export": [],
    "torch.functional": ["lazygrad"],
    "torch.fx": [{"wrap": compiling.unchanged}],
    "torch.hub": ["lazygrad.compat.hub"],
    "torch.jit": ["lazygrad.compat.scripting"],
    "torch.jit.annotations": [typing, {"Tensor": lazygrad.Tensor}],
    **{f"torch.{name}": [accelerators.ABSENT] for name in ("mps", "mtia", "xpu")},
    "torch.multiprocessing": ["lazygrad.compat.processes", "multiprocessing"],
    "torch.nn.common_types": [_SIZES],
    "torch.nn.functional": [_NO_OVERRIDES],
    "torch.nn.modules.instancenorm": ["lazygrad.nn.modules.batchnorm"],
    "torch.nn.parallel": [{"DataParallel": lazygrad.nn.DataParallel}],
    "torch.onnx": [{"is_in_onnx_export": compiling.is_compiling}],
    "torch.overrides": [_NO_OVERRIDES, {"is_tensor_like": lazygrad.is_tensor}],
    "torch.torch_version": [{"TorchVersion": TorchVersion}],
    "torch.types": [{"Device": lazygrad.device | str | int | None, "Number": bool | int | float}],
    "torch.utils.data._utils.collate": ["lazygrad.utils.data.collate"],
    "torch.utils.model_zoo": ["lazygrad.compat.hub"],
    "torch.version": [{"__version__": str(VERSION)}, dict.fromkeys(["cuda", "hip", "xpu", "git_version"])],
}


@functools.cache
def sources(name: str) -> list[Any]:
    """The first that has a name gives it. There are none for a module that lazygrad lacks."""
    parent, _, child = name.rpartition(".")
    found = [pkgutil.resolve_name(x) if isinstance(x, str) else x for x in ADDED.get(name, ())] + _shared(name)
    if child in FILES.get(parent, "").split():
        found += sources(parent)
    if name in UNUSABLE:
        found.append(unusable(name, UNUSABLE[name]))
    is_package = any(other.startswith(f"{name}.") for other in (*ADDED, *UNUSABLE))
    return found or [{}] * is_package


def _shared(name: str) -> list[ModuleType]:
    path = name.split(".")[1:]
    if not path or path[0] not in SHARED:
        return []
    with contextlib.suppress(AttributeError):
        if isinstance(found := functools.reduce(getattr, path, lazygrad), ModuleType):
            return [found] if found.__name__.startswith("lazygrad.") else []
    own = ".".join(["lazygrad", *path])
    try:
        return [importlib.import_module(own)]
    except ModuleNotFoundError as error:
        if not own.startswith(error.name or "?"):
            raise
        return []
