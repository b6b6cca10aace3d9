import functools

import pytest

from lazygrad.runtime.backends import open_device
from lazygrad.runtime.llvm.host import OLDER_CPUS, cpu_target
from lazygrad.runtime.llvm.jit import LLVMCompiler

_compiler = functools.cache(LLVMCompiler)


@pytest.fixture(params=["host", "sse2"])
def cpu(request, monkeypatch):
    """Kernels are also written and compiled for a CPU with 16-byte vectors, no FMA and no conversion instructions."""
    device = open_device("cpu")
    if request.param != "host":
        name, features = OLDER_CPUS[request.param]
        if not features <= device.target.features:
            pytest.skip(f"this CPU lacks {request.param}")
        monkeypatch.setattr(device, "target", cpu_target(device.target.triple, name, features))
        monkeypatch.setattr(device, "compiler", _compiler(device.target))
    return "cpu"
