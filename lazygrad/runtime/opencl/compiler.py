"""OpenCL C to the driver's binaries, and back to programs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from lazygrad.runtime.compiler import Compiler, compile_error
from lazygrad.runtime.launch import Source

_POCL_VARIABLES = ("POCL_EXTRA_BUILD_FLAGS", "POCL_WORK_GROUP_METHOD", "POCL_LLVM_CPU_NAME", "POCL_KERNELLIB_NAME")
_OWN_OPTIONS = re.compile(r"^// (-cl-nv-maxrregcount=\d+)$", re.MULTILINE)  # what OpenCL C has no attribute for


@dataclass(frozen=True)
class OpenCLProgram:
    name: str
    built: Any

    def new_kernel(self) -> Any:
        """A kernel object, with arguments of its own."""
        return cl.Kernel(self.built, self.name)


def identity(device: Any) -> tuple[str, ...]:
    """What a binary depends on. PoCL names the kind of CPU only in the device's version, and reads variables."""
    platform = device.platform
    variables = [f"{name}={os.environ[name]}" for name in _POCL_VARIABLES if name in os.environ]
    return platform.name, platform.version, device.name, device.version, device.driver_version, *variables


def rounds_division(device: Any) -> bool:
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


class OpenCLCompiler(Compiler):
    """Builds with pyopencl's bare `_Program`. The public class has its own cache, and warns of every log."""

    def __init__(self, context: Any, device: Any) -> None:
        self._context = context
        self._device = device
        self._options = "-cl-std=CL1.2 -w"
        if rounds_division(device):
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        super().__init__(*identity(device), self._options)

    def compile(self, source: Source) -> bytes:
        program = self._build(source, source.text)
        [binary] = program.built.get_info(cl.program_info.BINARIES)
        return bytes(binary)

    def load(self, source: Source, binary: bytes) -> OpenCLProgram:
        return self._build(source, [self._device], [binary])

    def _build(self, source: Source, *origin: Any) -> OpenCLProgram:
        built = None
        try:
            built = cl._cl._Program(self._context, *origin)
            built._build(options=" ".join([self._options, *_OWN_OPTIONS.findall(source.text)]).encode())
            program = OpenCLProgram(source.name, built)
            program.new_kernel()  # fails if the text has no kernel of that name
        except cl.Error as error:
            log = "" if built is None else built.get_build_info(self._device, cl.program_build_info.LOG)
            raise compile_error(source, ".cl", f"{error}\n{log}") from None
        return program
