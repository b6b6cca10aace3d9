"""Typical kernels run as for older x86-64 CPUs, and compile for CPUs that may not be at hand."""

import struct

import llvmlite.binding as llvm
import pytest
from oracle import compare, noise
from runtime.handwritten import run_python

import lazygrad
from lazygrad.engine import inspect
from lazygrad.exporting import cpus
from lazygrad.runtime.launch import Source
from lazygrad.runtime.llvm.host import OLDER_CPUS, cpu_target, host_target
from lazygrad.runtime.llvm.jit import LLVMCompiler
from lazygrad.settings import settings

_AVX512 = OLDER_CPUS["avx2"][1] | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# Each with its number in an ELF header.
OTHER_CPUS = {
    "neon": (cpu_target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon", "fp-armv8"})), 183),
    "avx512": (cpu_target("x86_64-unknown-linux-gnu", "x86-64-v4", _AVX512), 62),
}


def maps(T, device):
    x, y = noise(T, device, 37, 70), noise(T, device, 70, 37).T
    return x.sin() * y.exp() + x.tanh(), x.abs() ** y + y.erf(), (x.abs().log1p() * 9).floor().int() % 7


def reductions(T, device):
    x = noise(T, device, 37, 70)
    return x.sum(0), x.softmax(1), x.argmax(1), x.double().var(), x[x.argmax(0)]


def products(T, device):
    return [(noise(T, device, 50, 70) @ noise(T, device, 31, 70).T).relu()]


def convolution(T, device):
    x, w = noise(T, device, 2, 5, 9, 9).requires_grad_(), noise(T, device, 7, 5, 3, 3).requires_grad_()
    y = T.nn.functional.conv2d(x, w, padding=1)
    return y.detach(), *T.autograd.grad(y.tanh().sum(), (x, w))


def attention(T, device):
    q = noise(T, device, 1, 2, 70, 16)
    return [T.nn.functional.scaled_dot_product_attention(q, q.flip(2), q, is_causal=True)]


def half_precision(T, device):
    x = noise(T, device, 37, 70)
    return x.half() + 1, x.bfloat16() * 3, x.double().half()


def random(T, device):
    return T.randn(1000, device=device), T.rand(1000, device=device), T.randint(9, (1000,), device=device)


PROGRAMS = [maps, reductions, products, convolution, attention, half_precision]


@pytest.mark.parametrize("cpu", OLDER_CPUS, indirect=True)
@pytest.mark.parametrize("program", PROGRAMS)
def test_kernels_run_on_older_cpus(cpu, program):
    compare(program, cpu, atol=1e-4)


@pytest.mark.parametrize("name", OTHER_CPUS)
@pytest.mark.parametrize("program", [*PROGRAMS, random])
def test_kernels_compile_for_other_cpus(monkeypatch, name, program):
    target, machine = OTHER_CPUS[name]
    monkeypatch.setattr(inspect, "target_for", lambda backend: target)
    compiler, kernels = LLVMCompiler(target), lazygrad.kernels(*program(lazygrad, "cpu"), backend="llvm")
    assert any(" x float>" in kernel.source for kernel in kernels)
    for kernel in kernels:
        binary = compiler.compile(Source(kernel.name, kernel.source))
        assert struct.unpack_from("<4s14xH", binary) == (b"\x7fELF", machine)
        assert not any(helper in binary for helper in (b"\0__trunc", b"\0__extend", b"\0__gnu_"))  # none would link


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("sse2"), reason="this is no x86-64 CPU")
def test_a_process_can_be_held_to_an_older_cpu():
    code = """
        import lazygrad
        x = lazygrad.ones(1 << 20, device="cpu").realize() * 2
        print("<4 x float>" in lazygrad.kernels(x)[0].source, x.sum().item())
    """
    assert run_python(code, LAZYGRAD_TEST_CPU="sse2") == "True 2097152.0"


@pytest.mark.parametrize(("name", "complaint"), [("sse3", "must be sse2 or avx2"), ("avx2", "this CPU lacks .*fma")])
def test_a_cpu_that_cannot_be_imitated_is_refused(monkeypatch, name, complaint):
    monkeypatch.setattr(settings, "test_cpu", name)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"sse2": True, "fma": False})
    with pytest.raises(RuntimeError, match=complaint):
        host_target.__wrapped__()


def test_apple_silicon_has_neon_though_llvm_reports_nothing(monkeypatch, tmp_path):
    module = lazygrad.nn.Linear(8, 8, device="cpu").half()
    example = lazygrad.ones(2, 8, device="cpu").half()
    lazygrad.realize(example, *module.parameters())
    with monkeypatch.context() as apple:
        apple.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
        apple.setattr(llvm, "get_host_cpu_name", lambda: "apple-m2")
        apple.setattr(llvm, "get_host_cpu_features", dict)
        apple.setattr(settings, "test_cpu", None)
        target = host_target.__wrapped__()
    assert "neon" in target.features
    monkeypatch.setattr(cpus, "host_target", lambda: target)
    lazygrad.export(module, example, tmp_path)
    assert (tmp_path / "model.o").read_bytes()[:8] == struct.pack("<2I", 0xFEEDFACF, 0x0100000C)  # Mach-O, for ARM64
