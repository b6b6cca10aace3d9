"""The printers that the table of backends (`graph/registry.py`) names. Each gives a kernel's source for a target."""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.render import c, dialects, llvm
from lazygrad.graph.target import Target


def print_cuda(kernel: ir.KernelIR, target: Target) -> str:
    return c.render(kernel, dialects.CUDA)


def print_opencl(kernel: ir.KernelIR, target: Target) -> str:
    return c.render(kernel, dialects.opencl_dialect(target))


def print_llvm(kernel: ir.KernelIR, target: Target) -> str:
    return llvm.render(kernel)
