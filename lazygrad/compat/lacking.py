"""How a program learns that lazygrad lacks something of PyTorch's."""

from __future__ import annotations

from typing import Any, NoReturn

from lazygrad.tensors.tensor import Tensor

_METHODS = """
    angle apply_ as_strided_scatter cauchy_ geometric_ put_ share_memory_
    ccol_indices cdouble cfloat chalf cholesky_inverse coalesce col_indices
    crow_indices dense_dim dequantize dim_order frexp gcd gcd_ geqrf histogram i0 i0_ igamma igamma_ igammac igammac_
    imag index_reduce index_reduce_ indices int_repr is_coalesced istft lcm lcm_ lu lu_solve map_ map2_ nanmedian
    nanquantile new_empty_strided nonzero_static orgqr ormqr polygamma polygamma_ q_scale q_zero_point qscheme
    row_indices sparse_dim sparse_mask stft storage_type to_mkldnn to_padded_tensor to_sparse to_sparse_bsc
    to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr values _make_wrapper_subclass
"""

# Packages import these, or list them in tables, for paths that most programs never take. So they exist, and raise when
# they are called. A name that programs probe for with `hasattr` is better left out.
UNUSABLE = {
    "torch": """
        complex32 complex64 complex128 cfloat cdouble chalf float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
        float8_e8m0fnu uint16 uint32 uint64 qint8 qint32 quint8 sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc
        jagged SymInt SymFloat SymBool ScriptObject PyTorchFileReader Storage
        Graph Value Node
    """,
    "torch._C": "Graph Node Value",
    "torch._dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    "torch._tensor_str": "PRINT_OPTS _tensor_str",
    "torch.ao.quantization": "DeQuantStub QuantStub",
    "torch.autograd.graph": "save_on_cpu saved_tensors_hooks",
    "torch.autograd.profiler": "emit_nvtx",
    "torch.cuda": "CUDAGraph MemPool graph graph_pool_handle",
    "torch.distributed": "all_to_all_single get_process_group_ranks",
    "torch.distributed._composable.fsdp": "fully_shard",
    "torch.distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
    "torch.distributed._tensor": "DTensor",
    "torch.distributed.algorithms.join": "Join",
    "torch.distributed.device_mesh": "DeviceMesh init_device_mesh",
    "torch.distributed.fsdp": "CPUOffloadPolicy MixedPrecisionPolicy",
    "torch.distributed.rpc": "RRef",
    "torch.distributed.tensor": "DTensor distribute_tensor",
    "torch.distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "torch.distributions": """
        Binomial Chi2 ContinuousBernoulli FisherSnedecor Geometric HalfCauchy HalfNormal InverseGamma Kumaraswamy
        LKJCholesky LogisticNormal LowRankMultivariateNormal Multinomial Pareto VonMises Weibull Wishart
    """,
    "torch.export": "Dim ExportedProgram export",
    "torch.fft": "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift",
    "torch.futures": "Future",
    "torch.fx": "Graph GraphModule Interpreter Node Proxy Tracer symbolic_trace",
    "torch.fx.graph_module": "_CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
    "torch.fx.node": "Node Target",
    "torch.fx.proxy": "Proxy",
    "torch.jit": "load save",
    "torch.library": "Library",
    "torch.linalg": "inv_ex",
    "torch.nested": "as_nested_tensor nested_tensor",
    "torch.nn": """
        AdaptiveLogSoftmaxWithLoss FractionalMaxPool2d FractionalMaxPool3d LazyInstanceNorm1d LazyInstanceNorm2d
        LazyInstanceNorm3d MultiLabelMarginLoss
    """,
    "torch.nn.attention.flex_attention": "AuxRequest BlockMask create_block_mask flex_attention",
    "torch.nn.utils.prune": """
        BasePruningMethod L1Unstructured LnStructured RandomStructured RandomUnstructured l1_unstructured ln_structured
        random_structured random_unstructured
    """,
    "torch.onnx": "export",
    "torch.optim": "ASGD Rprop SparseAdam",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils.cpp_extension": "load load_inline",
    "torch.utils.data": "IterDataPipe",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter _MultiProcessingDataLoaderIter",
}


def lacks(name: str) -> str:
    return f"lazygrad lacks {name}"


class _MissingMethod:
    """A descriptor that says that lazygrad lacks a method. A `__getattr__` on `Tensor` would slow every other name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(lacks(f"Tensor.{self.name}"))


def explain_missing_methods() -> None:
    for name in _METHODS.split():
        if not hasattr(Tensor, name):
            setattr(Tensor, name, _MissingMethod(name))


class Unusable(type):
    """The metaclass of a missing class, which serves in annotations, `isinstance` and as a base, but not in calls."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(lacks(next(repr(x) for x in cls.__mro__ if "_full_name" in vars(x))))

    def __getitem__(cls, _: Any) -> Unusable:
        return cls

    def __repr__(cls) -> str:
        return vars(cls).get("_full_name") or super().__repr__()


def unusable(module: str, names: str) -> dict[str, Any]:
    return {
        name: Unusable(name, (), {"_full_name": f"{module}.{name}", "__module__": module}) for name in names.split()
    }


class Operators:
    """`torch.ops.aten`. Tensor subclasses key tables by its operators and their overloads, and none can be called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Operators:
        if name.startswith("__") or name == "overloads":
            raise AttributeError(lacks(f"{self._name}.{name}"))
        return vars(self).setdefault(name, Operators(f"{self._name}.{name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(lacks(self._name))
