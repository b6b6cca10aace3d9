"""What lazygrad adds to PyTorch's API, and the switches that scripts set."""

import os
import subprocess
import sys

import pytest

import lazygrad as lg
from lazygrad.settings import settings


def run_python(program):
    environment = os.environ | {"LAZYGRAD_BACKEND": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def test_import_loads_no_backend_and_no_torch():
    heavy = {"llvmlite", "pyopencl", "cuda", "pycuda", "torch", "networkx"}
    result = run_python(f"import sys, lazygrad; print({heavy} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


def test_threads_can_be_chosen_until_they_start():
    steps = "lg.get_num_threads(); lg.set_num_threads(3); lg.tensor(1); lg.set_num_threads(1)"
    result = run_python(f"import lazygrad as lg; {steps}; print(lg.get_num_threads())")
    assert result.stdout == "3\n" and "started already" in result.stderr


def test_realize_returns_what_it_was_given():
    x, y = lg.rand(3), lg.rand(2)
    assert x.realize() is x and lg.realize() == ()
    assert [id(z) for z in lg.realize(x, y)] == [id(x), id(y)]
    with pytest.raises(TypeError, match="list"):
        lg.realize([x, y])


@pytest.mark.parametrize("run", [lg.realize, lambda x: lg.cuda.synchronize()])
def test_work_waits_until_it_is_asked_for(run):
    x, before = lg.rand(1 << 20), lg.stats()
    lg.synchronize()
    assert lg.stats().kernels_launched == before.kernels_launched
    run(x)
    launched = lg.stats().kernels_launched
    x.numpy()
    assert before.kernels_launched < launched == lg.stats().kernels_launched
    assert lg.stats().peak_bytes >= lg.stats().bytes_in_use >= x.nbytes


@pytest.mark.parametrize("backend", [None, "cuda", "opencl", "llvm"])
def test_kernels_are_shown_without_being_run(backend):
    x, before = lg.rand(8).exp(), lg.stats().kernels_launched
    (kernel,) = lg.kernels(x, backend=backend)
    assert kernel.name in kernel.source and lg.stats().kernels_launched == before


def test_compile_keeps_the_function():
    assert lg.compile(abs, mode="max-autotune") is lg.compile(fullgraph=True)(abs) is abs


def test_either_switch_asks_for_determinism():
    lg.use_deterministic_algorithms(True)
    lg.backends.cudnn.deterministic = False
    assert settings.numerics.deterministic and lg.are_deterministic_algorithms_enabled()
    lg.backends.cudnn.deterministic = True
    lg.use_deterministic_algorithms(False)
    assert settings.numerics.deterministic
    lg.backends.cudnn.deterministic = False
    assert not settings.numerics.deterministic


def test_a_kernel_is_named_by_its_kind_and_its_calls_without_saying_either_twice():
    q = lg.rand(2, 8, 4).realize()
    results = q.exp(), lg.nn.functional.scaled_dot_product_attention(q, q, q)
    assert [kernel.name for x in results for kernel in lg.kernels(x, backend="cuda")] == ["map_exp", "attention"]
