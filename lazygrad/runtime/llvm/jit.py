"""LLVM IR to object code, and object code to a function in this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import queue
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from lazygrad.graph.target import Target
from lazygrad.runtime.compiler import Compiler, compile_error
from lazygrad.runtime.launch import Source

# No IR passes run: kernels arrive vectorized and unrolled, and the passes cost time and leak memory.
_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}
_library_numbers = itertools.count()


@dataclass(frozen=True)
class LLVMProgram:
    address: int
    library: Any  # the code is freed with it


class LLVMCompiler(Compiler):
    parallel = True

    def __init__(self, target: Target) -> None:
        self._jit = _jit()
        # What is absent is named too: a virtual machine can hide extensions that its CPU's name implies.
        known = llvm.get_host_cpu_features() if target.triple == llvm.get_process_triple() else ()
        names = sorted({*known, *target.features})
        features = ",".join(("+" if name in target.features else "-") + name for name in names)
        create = llvm.Target.from_triple(target.triple).create_target_machine
        self._new_machine = functools.partial(create, target.cpu, features, **_OPTIONS)
        self._idle_machines = queue.SimpleQueue[Any]()  # one serves one thread at a time
        self._idle_machines.put(machine := self._new_machine())
        self._triple = target.triple
        self._layout = str(machine.target_data)
        version = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"
        super().__init__(version, target.triple, target.cpu, features, str(_OPTIONS))

    def compile(self, source: Source) -> bytes:
        try:
            machine = self._idle_machines.get_nowait()
        except queue.Empty:
            machine = self._new_machine()
        try:
            # A context keeps every type and constant that it has seen, so each kernel gets its own.
            with llvm.create_context() as context, llvm.parse_assembly(source.text, context) as module:
                module.triple = self._triple
                module.data_layout = self._layout
                module.verify()
                return _emit_object(machine, module)
        except RuntimeError as error:
            raise compile_error(source, ".ll", str(error)) from None
        finally:
            self._idle_machines.put(machine)

    def load(self, source: Source, binary: bytes) -> LLVMProgram:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process().export_symbol(source.name)
        try:
            library = builder.link(self._jit, f"kernel{next(_library_numbers)}")
        except RuntimeError as error:
            raise compile_error(source, ".ll", str(error)) from None
        return LLVMProgram(library[source.name], library)


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, without the lock that llvmlite holds in every call.

    This is nine tenths of a compile. LLVM allows it in several threads that each have a machine and a context.
    """
    with ffi.OutputString() as message:
        emitted = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, message)
        if not emitted:
            raise RuntimeError(str(message))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(emitted), ffi.lib.LLVMPY_GetBufferSize(emitted))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(emitted)


@functools.cache
def _jit() -> Any:
    """The process's one JIT, which must outlive every program."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # JITLink keeps a library's sections together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True)
