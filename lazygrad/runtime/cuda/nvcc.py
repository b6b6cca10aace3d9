"""CUDA C to a cubin with nvcc, through PyCUDA's wrapper."""

from __future__ import annotations

import re

from pycuda import compiler, driver

from lazygrad.runtime.compiler import compile_error
from lazygrad.runtime.cuda.options import OPTIONS, architecture
from lazygrad.runtime.launch import Source


def version() -> tuple[int, ...]:
    match = re.search(r"V(\d+)\.(\d+)\.(\d+)", compiler.get_nvcc_version("nvcc"))
    return tuple(map(int, match.groups())) if match else (0,)


def compile_cubin(source: Source, capability: int) -> bytes:
    options = [*OPTIONS, "--disable-warnings"]
    try:
        return compiler.compile(
            source.text, options=options, no_extern_c=True, arch=architecture(capability), cache_dir=False
        )
    except driver.CompileError as error:
        raise compile_error(source, ".cu", str(error)) from None
