"""A lazy tensor compiler with PyTorch's API: `import lazygrad as torch`."""

# ruff: noqa: F401, F403, I001
from math import e, inf, nan, pi

from lazygrad import (
    _C, amp, autograd, backends, cuda, distributed, distributions, fft, func, linalg, masked, nn, optim, overrides,
    profiler, random, signal, sparse, special, testing, utils,
)  # fmt: skip
from lazygrad.amp import GradScaler, autocast
from lazygrad.amp.autocast_mode import get_autocast_dtype, is_autocast_enabled
from lazygrad.autograd import functional as _functional
from lazygrad.autograd.anomaly import is_anomaly_enabled
from lazygrad.autograd.grad_mode import (
    enable_grad, inference_mode, is_grad_enabled, is_inference_mode_enabled, no_grad, set_grad_enabled,
)  # fmt: skip
from lazygrad.backends import (
    are_deterministic_algorithms_enabled, get_float32_matmul_precision, get_num_threads, set_float32_matmul_precision,
    set_num_threads, use_deterministic_algorithms,
)  # fmt: skip
from lazygrad.compiling import compile
from lazygrad.core.aliasing.views import detach
from lazygrad.core.conversion import clone
from lazygrad.core.device import device, get_default_device, set_default_device
from lazygrad.core.layout.layouts import (
    channels_last, channels_last_3d, contiguous_format, layout, memory_format, preserve_format, sparse_coo, sparse_csc,
    sparse_csr, strided,
)  # fmt: skip
from lazygrad.core.overriding.entries import publish_package as _publish_package
from lazygrad.core.sharing.dlpack import from_dlpack
from lazygrad.core.typeinfo import (
    can_cast, finfo, get_default_dtype, iinfo, is_complex, is_floating_point, is_inference, is_tensor, numel,
    result_type, set_default_dtype,
)  # fmt: skip
from lazygrad.engine.record.spec import Size
from lazygrad.execution import kernels, realize, stats, synchronize
from lazygrad.exporting import export
from lazygrad.func import vmap
from lazygrad.graph.dtypes import DType as dtype
from lazygrad.graph.dtypes import (
    bfloat16, bool, complex64, complex128, float8_e4m3fn, float8_e5m2, float16, float32, float64, int8, int16, int32,
    int64, promote_types, uint8,
)  # fmt: skip
from lazygrad.nn.modules.rnn_functions import *
from lazygrad.ops.creation import *
from lazygrad.ops.fourier import *
from lazygrad.ops.indexing import *
from lazygrad.ops.matrices import *
from lazygrad.ops.neural import *
from lazygrad.ops.pointwise import *
from lazygrad.ops.products import *
from lazygrad.ops.random import *
from lazygrad.ops.reductions import *
from lazygrad.ops.shapes import *
from lazygrad.quantizing import quantize
from lazygrad.reports import explain, reporting, to_networkx
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.serialization import load, save
from lazygrad.sparse.formats import sparse_compressed_tensor, sparse_coo_tensor, sparse_csc_tensor, sparse_csr_tensor
from lazygrad.tensors.foreach import *
from lazygrad.tensors.printing import set_printoptions
from lazygrad.tensors.tensor import Tensor
from lazygrad.tracing.function import jit

__version__ = "0.1.0"

half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128
short, int, long = int16, int32, int64
newaxis = None
spmm = sparse.mm

_publish_package(globals())
