"""DLPack with NumPy and PyTorch. Without a GPU, the CUDA paths also run on the CPU, against a simulated driver."""

import contextlib
import ctypes
import threading
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from oracle import assert_same, computed
from runtime.handwritten import run_python

import lazygrad
from lazygrad.core.sharing import dlpack as tensor_dlpack
from lazygrad.core.sharing import gpu as gpu_sharing
from lazygrad.engine.memory import pressure
from lazygrad.graph import dtypes
from lazygrad.runtime import dlpack
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda import libcuda
from lazygrad.utils.dlpack import from_dlpack, to_dlpack

VIEWS = [
    lambda x: x,
    lambda x: x.swapaxes(0, 2),
    lambda x: x[1:, ::2, 1:],
    lambda x: x[1, 2, 3:],
    lambda x: x[1, 2, 3, ...],
    lambda x: x[:, :0],
]
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
REVERSED = [CUBE[::-1], CUBE[:, ::-2, ::-1].T, np.broadcast_to(CUBE[0, :, None, 1], (2, 3, 5))]


@pytest.fixture
def there(device):
    """PyTorch's device for the data of a tensor on `device`."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def gpu(there):
    if there != "cuda":
        pytest.skip("only CUDA has streams")


@pytest.mark.parametrize("name", [dtype.name for dtype in dtypes.ALL])
def test_each_dtype_goes_to_pytorch_and_back(name, device, there):
    want = torch.tensor([[0, 1, 2], [0, 100, 5]], device=there).to(getattr(torch, name))
    x = lazygrad.from_dlpack(want.T, device=device)
    assert x.device.type == device
    assert_same(x, want.T)
    for got in torch.from_dlpack(x), torch.from_dlpack(to_dlpack(x)):
        torch.testing.assert_close(got, want.T, rtol=0, atol=0)


def test_views_of_pytorch_stay_on_their_device(device, there):
    cube, own = torch.tensor(CUBE, device=there), lazygrad.tensor(CUBE, device=device)
    for view in [*VIEWS, lambda x: x[:, :1].expand(2, 5, 4)]:
        for x in from_dlpack(view(cube)), from_dlpack(torch.utils.dlpack.to_dlpack(view(cube))):
            assert x.device.type == there
            assert_same(x, view(cube))
        torch.testing.assert_close(torch.from_dlpack(view(own)), view(cube))


def test_numpy_both_ways(device):
    unaligned = np.frombuffer(b"." + CUBE.tobytes(), np.float32, offset=1)  # and read-only
    for array in [*(view(CUBE) for view in VIEWS), *REVERSED, unaligned, CUBE > 3]:
        got = np.from_dlpack(lazygrad.from_dlpack(array, device=device), device="cpu")
        assert_array_equal(got, array, strict=True)
        assert got.flags.writeable or not array.flags.writeable


def test_a_write_on_one_side_shows_on_the_other(device, there):
    source = torch.ones(3, 2, device=there).t()
    taken, own = from_dlpack(source, copy=False), lazygrad.ones(3, 2, device=device).t() * 1
    given, copied, pending = (
        torch.from_dlpack(own[1]),
        torch.from_dlpack(own.__dlpack__(copy=True)),
        own + taken.to(device),
    )
    source[0] = 3
    given.add_(5)
    for _ in range(3):
        own.mul_(2)
        taken[:, 1].add_(1)
    assert (source.tolist(), given.tolist()) == ([[3, 6, 3], [1, 4, 1]], [48] * 3)
    assert (taken.tolist(), own.tolist()) == (source.tolist(), [[8] * 3, [48] * 3])
    assert (copied.tolist(), pending.tolist(), given.stride()) == ([[1] * 3] * 2, [[2] * 3] * 2, (2,))
    del own
    lazygrad.realize(*(lazygrad.full((6,), float(i), device=device) for i in range(4)))  # these reuse free memory
    assert given.tolist() == [48] * 3


def test_its_own_tensors_are_shared_on_their_device(device):
    x = lazygrad.ones(2, device=device)
    y, z = from_dlpack(x).add_(1), from_dlpack(x, copy=True).add_(1)
    assert (y.device, x.tolist(), y.tolist(), z.tolist()) == (x.device, [2, 2], [2, 2], [3, 3])


def test_versions_and_producers_from_before_them():
    class Old:
        __dlpack_device__ = CUBE.__dlpack_device__

        def __dlpack__(self, stream=None):
            return CUBE.__dlpack__()

    x = from_dlpack(Old())
    names = [repr(x.__dlpack__(max_version=version)).split('"')[1] for version in (None, (0, 8), (1, 3), (2, 0))]
    assert names == ["dltensor"] * 2 + ["dltensor_versioned"] * 2
    assert from_dlpack(x.__dlpack__(max_version=(1, 0), copy=True)).tolist() == CUBE.tolist()


def test_refusals(device):
    x = lazygrad.ones(2, device=device)
    future = CUBE.__dlpack__(max_version=(1, 0))
    dlpack._structure(future, b"dltensor_versioned").version[0] = 2
    for error, text, action in [
        (BufferError, "detach", lambda: x.clone().requires_grad_().__dlpack__()),
        (BufferError, "detach", lambda: from_dlpack(x.clone().requires_grad_())),
        (BufferError, "copy=False", lambda: from_dlpack(CUBE[::-1], copy=False)),
        (BufferError, "device type 8", lambda: x.__dlpack__(dl_device=(8, 0))),
        (BufferError, "uint16", lambda: from_dlpack(CUBE.astype(np.uint16))),
        (BufferError, "DLPack 2", lambda: from_dlpack(future)),
        (TypeError, "stream", lambda: x.__dlpack__(stream="default")),
        (RuntimeError, "capsule or an object", lambda: from_dlpack([1])),
        (IndexError, "out of bounds", lambda: x[computed(lazygrad, [2], device)].__dlpack__()),
        (RuntimeError, "jit", lambda: lazygrad.jit(to_dlpack)(x)),
    ]:
        with pytest.raises(error, match=text):
            action()


def test_a_capsule_is_consumed_once_and_a_refused_one_is_kept():
    array = CUBE.copy()
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    assert from_dlpack(capsule).tolist() == CUBE.tolist()
    assert alive() is None
    with pytest.raises(RuntimeError, match="only once"):
        from_dlpack(capsule)
    refused = np.arange(3, dtype=np.uint16).__dlpack__()
    with pytest.raises(BufferError, match="uint16"):
        from_dlpack(refused)
    assert torch.from_dlpack(refused).tolist() == [0, 1, 2]


@pytest.mark.parametrize("versioned", [False, True])
def test_the_owner_lives_until_the_consumer_lets_go(versioned):
    def capsule():
        owner = CUBE.copy()
        owners.append(weakref.ref(owner))
        return dlpack.pack(
            dlpack.Memory(owner.ctypes.data, (1, 0), dtypes.float32, (24,), (1,)), owner, versioned, False
        )

    owners = []
    capsule()
    with pytest.raises(ZeroDivisionError):
        print(capsule(), torch.from_dlpack(capsule()), 1 / 0)  # both are dropped while the error is being raised
    held = [torch.from_dlpack(capsule())]
    assert [owner() is None for owner in owners] == [True, True, True, False]
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert owners[-1]() is None


def test_consumers_may_outlive_the_interpreter(device):
    code = f"""
        import ctypes, numpy, lazygrad
        from lazygrad.runtime import dlpack
        x = lazygrad.tensor([1, 2], device="{device}")
        unconsumed, array, late = x.__dlpack__(), numpy.from_dlpack(x, device="cpu"), x.__dlpack__()
        managed = dlpack._structure(late, b"dltensor")
        dlpack._set_name(late, dlpack._CAPSULES[b"dltensor"][1])
        getattr(ctypes.CDLL(None), "__cxa_atexit")(managed.deleter, ctypes.byref(managed), None)
        print(array)
    """
    assert run_python(code) == "[1 2]"


def _keep_busy():
    x = torch.ones(4096, 4096, device="cuda")
    for _ in range(40):
        x = x @ x / 4096


@pytest.mark.parametrize("bare", [False, True])
def test_an_import_waits_for_the_producers_stream(gpu, bare):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(1 << 20, device="cuda")
        source.add_(0)  # loading its kernel could wait for the device
        _keep_busy()
        source.add_(1)
        x = from_dlpack(torch.utils.dlpack.to_dlpack(source) if bare else source)
        first = x * 1
        _keep_busy()
        source.add_(1)
    assert (first.numpy() == 1).all() and (x.numpy() == 2).all()


def test_lent_memory_is_reused_only_after_the_consumers_work(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(3):
            lent = torch.from_dlpack(lazygrad.full((1 << 20,), float(step), device="cuda") + 1)
            _keep_busy()
            result = lent * 2
            del lent
            to_dlpack(lazygrad.full((1 << 20,), -1.0, device="cuda"))
            assert (result == 2 * step + 2).all()


def test_loans_come_back_and_offloaded_tensors_are_lent(gpu, monkeypatch):
    opened, x = open_device("cuda"), lazygrad.tensor(CUBE, device="cuda")
    opened.release_dropped()
    before = lazygrad.stats().bytes_in_use
    for _ in range(20):
        torch.from_dlpack(x)
        (x * 1).realize()
    lazygrad.cuda.empty_cache()
    assert lazygrad.stats().bytes_in_use <= before
    monkeypatch.setattr(opened, "offloader", None)
    buffer = x._value().buffer
    pressure.offloader(opened).replace(buffer, opened.offloader.save(buffer))
    assert torch.from_dlpack(x).tolist() == CUBE.tolist()


class SimulatedDriver(contextlib.nullcontext):
    """Copies happen only when the stream is waited for."""

    def __init__(self):
        super().__init__()
        self.dropped, self.queued, self.waits_for_all = [], [], 0

    def stream_handle(self):
        return 7

    def call(self, function, *arguments):
        if function == "cuCtxSynchronize":
            self.waits_for_all += 1
        else:
            assert (function, arguments[3].value) == ("cuMemcpyDtoDAsync_v2", 7)
            self.queued.append([x.value for x in arguments[:3]])

    def synchronize(self):
        while self.queued:
            ctypes.memmove(*self.queued.pop(0))


@pytest.fixture
def simulated(monkeypatch):
    driver, cpu = SimulatedDriver(), open_device("cpu")
    monkeypatch.setattr(libcuda, "call", driver.call)
    monkeypatch.setattr(cpu, "driver", driver, raising=False)
    monkeypatch.setattr(cpu, "release_dropped", lambda: None, raising=False)
    return driver


def test_the_gpu_path_reads_and_writes_any_strides(simulated, monkeypatch):
    monkeypatch.setattr(
        tensor_dlpack,
        "_over",
        lambda memory, part, _: gpu_sharing.GpuSharing.tensor(memory, memory.memory.dtype, part, "cpu"),
    )
    for array in [*(view(CUBE) for view in VIEWS), *REVERSED, (CUBE > 3).T]:
        assert_array_equal(from_dlpack(array).numpy(), array, strict=True)
    for view in VIEWS:
        got, want = CUBE.copy(), CUBE.copy()
        from_dlpack(view(got))[None].mul_(2)
        view(want)[...] *= 2
        assert_array_equal(got, want)


def test_a_loan_stays_out_of_the_pool_until_all_streams_are_idle(simulated):
    x = lazygrad.tensor(CUBE, device="cpu") + 1
    loan = gpu_sharing.lend(x).memory
    address, pool = loan.address, open_device("cpu").pool
    x += 1
    assert ctypes.string_at(address, CUBE.nbytes) == (CUBE + 2).tobytes()
    del loan
    assert x.sum().item() == (CUBE + 2).sum() and x._storage.shared is None
    waits = simulated.waits_for_all
    assert not pool.is_idle(address)
    simulated.dropped.pop()()
    assert (simulated.waits_for_all, pool.is_idle(address)) == (waits + 1, True)
