"""Links an exported model, and calls it with tensors that end at a page which cannot be touched."""

import ctypes
import mmap
import re
import shutil
import subprocess

import numpy as np
import pytest

import lazygrad
from lazygrad.exporting.codes import NUMBERS as CODES

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
_libc = ctypes.CDLL(None)


def build(compiler, *arguments):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    result = subprocess.run([compiler, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def array_of(x):
    x = x.detach()
    return x.view(lazygrad.int16).numpy().view(x.dtype.numpy) if x.dtype.is_half else x.numpy()


def fenced(array, writable):
    """A copy. So an access past its end is fatal, and it is seldom aligned beyond its elements."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
    for start, length, rights in (0, size, protection), (size, mmap.PAGESIZE, 0):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(length), rights) == 0
    return copy


class Linked:
    """A shared library, which also shows that the code is position-independent and needs no other library."""

    def __init__(self, folder):
        self.weights, path = folder / "model.weights", folder / "model.so"
        build("cc", "-shared", "-o", path, folder / "model.o", "-lm", "-pthread", "-Wl,-z,defs,-z,text")
        self.library = ctypes.CDLL(str(path))
        self.header = (folder / "model.h").read_text()
        ports = re.findall(r"/\* (out\w*): (\w+)\[(.*?)\]", self.header)
        self.outputs = [(getattr(lazygrad, dtype).numpy, eval(f"[{shape}]")) for _, dtype, shape in ports]
        code, self.handle = self.load(self.weights)
        assert code == 0

    def load(self, source):
        """From a path or from bytes. It gives the code and the handle."""
        handle = ctypes.c_void_p(1)
        if isinstance(source, bytes):
            data = fenced(np.frombuffer(source, np.uint8), writable=False)
            where = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.size)
            return self.library.model_load_memory(*where, ctypes.byref(handle)), handle
        return self.library.model_load(bytes(source), ctypes.byref(handle)), handle

    def run(self, *arrays):
        return self.library.model_run(
            self.handle, *(x if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays)
        )

    def __call__(self, *tensors, expect="OK"):
        inputs = [fenced(array_of(x), writable=False) for x in tensors]
        outputs = [fenced(np.full(shape, 77).astype(dtype), writable=True) for dtype, shape in self.outputs]
        assert self.run(*inputs, *outputs) == CODES[expect]
        return outputs


def exported(fn, examples, folder, **options):
    lazygrad.export(fn, examples, folder, **options)
    return Linked(folder)


def assert_same(arrays, tensors, tolerance=1e-5):
    tensors = tensors if isinstance(tensors, tuple | list) else [tensors]
    for got, want in zip(arrays, map(array_of, tensors), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=tolerance, atol=tolerance)
