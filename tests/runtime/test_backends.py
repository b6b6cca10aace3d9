import pytest
from runtime.handwritten import run_python

from lazygrad.runtime import backends
from lazygrad.runtime.cuda import device as cuda_device
from lazygrad.runtime.device import UnavailableError
from lazygrad.settings import settings


def default_for(backend, monkeypatch):
    monkeypatch.setattr(settings, "backend", backend)
    return backends.default_device_name.__wrapped__()


@pytest.fixture
def no_cuda(monkeypatch):
    def refuse():
        raise UnavailableError("no NVIDIA driver was found")

    monkeypatch.setattr(cuda_device, "list_cards", refuse)


def test_no_backend_is_loaded_until_it_is_needed():
    code = """
        import sys, lazygrad
        from lazygrad.graph.target import H100, OPENCL_GPU
        from lazygrad.runtime.backends import open_devices, target_for
        print(target_for("cuda") is H100, target_for("opencl") is OPENCL_GPU, open_devices())
        print({"llvmlite", "pyopencl", "cuda", "pycuda"} & set(sys.modules))
    """
    assert run_python(code) == "True True []\nset()"


def test_every_spelling_gives_the_same_device(device, monkeypatch):
    opened = backends.open_device(device)
    assert backends.open_device(device.upper()) is backends.open_device(opened.name) is opened
    assert default_for(device.title(), monkeypatch) == opened.name
    assert backends.open_devices().count(opened) == 1
    assert backends.target_for(opened.target.backend) is opened.target


def test_an_opencl_cpu_is_not_chosen_by_default(no_cuda, monkeypatch):
    opencl = pytest.importorskip("lazygrad.runtime.opencl.device")
    monkeypatch.setattr(opencl, "gpu_count", lambda: 0)
    assert default_for(None, monkeypatch) == "cpu"
    monkeypatch.setattr(opencl, "gpu_count", lambda: 1)
    assert default_for(None, monkeypatch) == "opencl:0"


@pytest.mark.parametrize(
    "backend, reason",
    [
        ("metal", "there is no such backend"),
        ("cuda:x", "there is no such backend"),
        ("cpu:1", "there is no device of that number"),
        ("cuda", "no NVIDIA driver was found"),
    ],
)
def test_a_backend_that_cannot_start_says_why(backend, reason, no_cuda, monkeypatch):
    with pytest.raises(RuntimeError, match=rf"^LAZYGRAD_BACKEND={backend}, but {reason}\..* (opencl, )?llvm\.$"):
        default_for(backend, monkeypatch)
    assert backends.device_count("cuda") == 0


def test_a_missing_package_is_named():
    code = """
        import sys
        sys.modules["pyopencl"] = None
        from lazygrad.runtime.backends import open_device
        try:
            open_device("opencl")
        except RuntimeError as error:
            print(error)
    """
    assert "pip install 'pyopencl>=" in run_python(code)


def test_an_unknown_cuda_binding_is_an_error(monkeypatch):
    monkeypatch.setattr(settings, "cuda_binding", "cupy")
    with pytest.raises(RuntimeError, match="LAZYGRAD_CUDA_BINDING=cupy, but it must be cuda-bindings or pycuda"):
        default_for(None, monkeypatch)
