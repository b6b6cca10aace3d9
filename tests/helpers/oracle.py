"""Runs one program in lazygrad and in PyTorch, and compares what they return."""

import numpy as np
import torch

import lazygrad

_TOLERANCES = {"float16": (2e-3, 1e-3), "bfloat16": (1.6e-2, 1e-2), "float64": (1e-9, 1e-10)}
_TOLERANCES["complex128"] = _TOLERANCES["float64"]


def noise(T, device, *shape, dtype=None, grad=False, seed=0):
    """Normal values that are the same in both frameworks. `dtype` is one of T's, or its name."""
    draw = np.random.default_rng(seed).standard_normal
    values = np.asarray(draw(shape), np.float32)
    if "complex" in str(dtype):
        values = np.asarray(values + 1j * np.asarray(draw(shape)), np.complex64)
    x = T.tensor(values, device=device)
    return x.to(getattr(T, dtype) if isinstance(dtype, str) else dtype or T.float32).requires_grad_(grad)


def computed(T, values, device=None):
    """Integers that come from a product, so that only the device knows them."""
    column = T.tensor(values, dtype=T.float32, device=device)[:, None]
    return (column @ column.new_ones(1, 1))[:, 0].long()


def _dtype_name(dtype):
    return str(dtype).rpartition(".")[2]


def _array(x):
    kind = np.complex128 if x.dtype.is_complex else np.float64 if x.dtype.is_floating_point else np.int64
    return np.array(x.tolist(), kind).reshape(tuple(x.shape))


def assert_same(got, want, rtol=None, atol=None, where="result"):
    """Tensors must agree in shape, dtype and values, floats up to a tolerance that suits the dtype."""
    if isinstance(want, torch.Tensor):
        assert isinstance(got, lazygrad.Tensor), f"{where}: {type(got)} is not a tensor"
        name = _dtype_name(want.dtype)
        assert (tuple(got.shape), _dtype_name(got.dtype)) == (tuple(want.shape), name), (
            f"{where}: {got.dtype}{list(got.shape)}, but PyTorch gives {want.dtype}{list(want.shape)}"
        )
        if want.dtype.is_floating_point or want.dtype.is_complex:
            _assert_close(_array(got), _array(want), name, rtol, atol, where)
        else:
            np.testing.assert_array_equal(_array(got), _array(want), where)
    elif isinstance(want, dict):
        assert list(got) == list(want), f"{where}: keys {list(got)}, but PyTorch gives {list(want)}"
        for key in want:
            assert_same(got[key], want[key], rtol, atol, f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{where}: {len(got)} items, but PyTorch gives {len(want)}"
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, rtol, atol, f"{where}[{i}]")
    elif isinstance(want, torch.dtype):
        assert _dtype_name(got) == _dtype_name(want), f"{where}: {got}, but PyTorch gives {want}"
    elif isinstance(want, float | complex | np.ndarray):
        _assert_close(got, want, "float32", rtol, atol, where)
    else:
        assert not isinstance(got, lazygrad.Tensor) and got == want, f"{where}: {got!r}, but PyTorch gives {want!r}"


def _assert_close(got, want, dtype, rtol, atol, where):
    relative, absolute = _TOLERANCES.get(dtype, (1e-4, 1e-5))
    rtol, atol = relative if rtol is None else rtol, absolute if atol is None else atol
    np.testing.assert_allclose(got, want, rtol, atol, equal_nan=True, err_msg=where)


def compare(program, device="cpu", rtol=None, atol=None):
    """Run `program(T, device)` in both. In lazygrad the device is also the default for new tensors."""
    want = program(torch, "cpu")
    with lazygrad.device(device):
        assert_same(program(lazygrad, device), want, rtol, atol)


def raised(action):
    """The name of the class of exception that `action()` raises, or None, for `compare` to compare."""
    try:
        action()
    except Exception as error:
        return type(error).__name__
    return None


def with_gradient(T, function, x):
    """The function's result, and the gradient of its sum."""
    y = function(x.requires_grad_())
    return y, T.autograd.grad(y.sum(), x)
