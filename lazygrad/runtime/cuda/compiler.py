"""CUDA C to programs: with NVRTC where it is installed, and otherwise with nvcc through PyCUDA."""

from __future__ import annotations

import functools
import importlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from lazygrad.runtime.compiler import Compiler, compile_error
from lazygrad.runtime.cuda import versions
from lazygrad.runtime.cuda.driver import Driver, Program
from lazygrad.runtime.cuda.libcuda import CudaError, is_out_of_memory
from lazygrad.runtime.cuda.options import OPTIONS, architecture
from lazygrad.runtime.device import UnavailableError
from lazygrad.runtime.launch import Source
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.weak import when_dropped


@dataclass(frozen=True)
class Toolkit:
    name: str
    version: tuple[int, ...]
    compile_cubin: Callable[[Source, int], bytes]


class CudaCompiler(Compiler):
    parallel = True

    def __init__(self, driver: Driver, toolkit: Toolkit, capability: int) -> None:
        super().__init__(toolkit.name, str(toolkit.version), architecture(capability), *OPTIONS)
        self._driver = driver
        self._toolkit = toolkit
        self._capability = capability

    def compile(self, source: Source) -> bytes:
        return self._toolkit.compile_cubin(source, self._capability)

    def load(self, source: Source, binary: bytes) -> Program:
        driver = self._driver
        try:
            with driver:
                module = driver.with_room(lambda: driver.load_module(binary))
                program = Program(source, binary, None)
                when_dropped(program, driver.dropped.append, functools.partial(driver.unload_module, module))
                program.function = driver.with_room(lambda: driver.find_function(module, source.name))
                return program
        except CudaError as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError(f"CUDA is out of memory: it has no room for the code of {source.name}") from None
            with driver:
                driver.synchronize()  # after a kernel has faulted every call fails, and this one is not to blame
            raise compile_error(source, ".cu", str(error)) from None


@functools.cache
def find_toolkit() -> Toolkit:
    try:
        return load_toolkit("nvrtc")
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"neither NVRTC ({error}) nor PyCUDA with nvcc is there to compile kernels"
    if shutil.which("nvcc"):
        try:
            return load_toolkit("nvcc")
        except ImportError:
            pass
    raise UnavailableError(reason, versions.remedy(), gpu_found=True)


def load_toolkit(name: str) -> Toolkit:
    module = importlib.import_module(f"{__package__}.{name}")
    return Toolkit(name, module.version(), module.compile_cubin)
