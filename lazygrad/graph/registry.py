"""The table of backends, which is all that the rest of the package knows of them.

A row names its code in strings, so that a backend's libraries are imported only when it is used.
"""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.graph import dtypes
from lazygrad.graph.target import H100, OPENCL_GPU, Target


@dataclass(frozen=True)
class Backend:
    name: str  # in LAZYGRAD_BACKEND and `Target.backend`. It also names its folder in `runtime/`, and its extra.
    device_type: str  # as in `device("cuda")`
    printer: str  # "module:function". It takes a kernel's IR and a target, and gives the source.
    language: str
    suffix: str  # of a file of that source
    packages: tuple[str, ...]  # what pip must install for it
    typical_target: Target | None  # assumed while no such device is open. None stands for this machine's CPU.
    autocast_dtype: dtypes.DType = dtypes.float16


# In order of priority: the default device is on the first that finds a GPU, and otherwise it is the CPU.
_ROWS = [
    Backend(
        name="cuda",
        device_type="cuda",
        printer="lazygrad.codegen.render.printers:print_cuda",
        language="CUDA C",
        suffix="cu",
        packages=("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<13.1"),
        typical_target=H100,
    ),
    Backend(
        name="opencl",
        device_type="opencl",
        printer="lazygrad.codegen.render.printers:print_opencl",
        language="OpenCL C",
        suffix="cl",
        packages=("pyopencl>=2025.1",),
        typical_target=OPENCL_GPU,
    ),
    Backend(
        name="llvm",
        device_type="cpu",
        printer="lazygrad.codegen.render.printers:print_llvm",
        language="LLVM IR",
        suffix="ll",
        packages=("llvmlite",),
        typical_target=None,
        autocast_dtype=dtypes.bfloat16,
    ),
]

BACKENDS = {backend.name: backend for backend in _ROWS}
BY_DEVICE_TYPE = {backend.device_type: backend for backend in _ROWS}
GPU_TYPES = tuple(kind for kind in BY_DEVICE_TYPE if kind != "cpu")
