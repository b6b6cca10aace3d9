"""The helpers with which a program makes its tensors and arrays, in either framework."""

import math

import numpy as np
import torch

from differential.formulas import DTYPES
from lazygrad.core.layout.unknown import check_known
from lazygrad.engine.record import known

MAX_ELEMENTS = 1 << 19
_ODD_FLOATS = (math.nan, math.inf, -math.inf, -0.0, -0.0, -0.0, 0.5, 257, 2049, -60000)
HELPERS = []


def dtype_name(dtype):
    return str(dtype).rpartition(".")[2]


def helper(method):
    """Marks a function that a program may call."""
    HELPERS.append(method.__name__)
    return method


class Inputs:
    def __init__(self, T, device):
        self.T, self.device, self.run, self.state = T, device, 0, {}
        # A helper that named `torch` or called `getattr` would reach more than a jitted function can guard.
        self.is_oracle, self.dtypes = T is torch, {name: getattr(T, name) for name in DTYPES}

    def _random(self, seed, shape):
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError("the tensor would be too large")
        return np.random.default_rng([seed, self.run])

    def _numbers(self, seed, shape, name, odd):
        random = self._random(seed, shape)
        values = random.integers(-3, 4, tuple(shape)).astype("float32" if "float" in name else name)
        if odd and values.size and name != "bool":
            choices = _ODD_FLOATS if "float" in name else (np.iinfo(name).min, np.iinfo(name).max)
            values.flat[random.integers(0, values.size, 3)] = random.choice(np.array(choices, values.dtype), 3)
        return values

    @helper
    def new(self, seed, shape, dtype="float32", odd=False):
        """Small integers, which differ from run to run. `odd` adds a few of the dtype's awkward values."""
        name = dtype_name(dtype)
        return self.T.tensor(self._numbers(seed, shape, name, odd), dtype=self.dtypes[name])

    @helper
    def lasting(self, seed, shape, dtype, odd=False):
        """As `new`, but later runs with this shape get the same storage, with what earlier ones wrote to it."""
        key = (seed, tuple(shape), dtype)
        if key not in self.state:
            self.state[key] = self.new(seed, shape, dtype, odd)
        return self.state[key].detach()

    @helper
    def places(self, seed, shape, extent):
        return self.T.tensor(self._random(seed, shape).integers(0, extent, tuple(shape)))

    @helper
    def part(self, x, axis, start, step):
        return x[(slice(None),) * axis + (slice(start, None, step),)]

    # Arrays and storage

    @helper
    def array(self, seed, shape, dtype, odd=False):
        """As `new`, in NumPy."""
        return self._numbers(seed, shape, dtype, odd).astype(dtype)

    @helper
    def lasting_array(self, seed, shape, dtype, odd=False):
        key = (seed, tuple(shape), dtype, "array")
        if key not in self.state:
            self.state[key] = self.array(seed, shape, dtype, odd)
        return self.state[key]

    @helper
    def refill(self, seed, array):
        array[...] = self._numbers(seed, array.shape, array.dtype.name, False)

    @helper
    def exportable(self, x):
        """PyTorch would let the storage grow after DLPack has taken it, and leave the consumer freed memory."""
        if self.is_oracle:
            torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()  # which forbids that
        else:
            check_known(x, "comparing the strides of an array")  # which has lazygrad's guess
        return x.detach() if x.requires_grad else x

    @helper
    def dlpack_array(self, x):
        """NumPy takes no memory of a GPU."""
        return np.asarray(x) if self.device.startswith("cuda") else np.from_dlpack(x)

    @helper
    def dlpack_tensor(self, x):
        """Host memory would come as a tensor of the CPU, whatever the program's device."""
        return self.T.from_dlpack(x) if self.device == "cpu" else self.T.from_numpy(self.dlpack_array(x))

    @helper
    def resize(self, x, shape):
        """What a storage grows by is undefined, so it is filled."""
        before = x.untyped_storage().nbytes() // x.element_size()
        after = x.resize_(shape).untyped_storage().nbytes() // x.element_size()
        if after > before:
            x.as_strided([after - before], [1], before).fill_(1)

    @helper
    def row_major(self, x):
        return x.clone(memory_format=self.T.contiguous_format)

    @helper
    def copied_if_thin(self, x):
        """For a result whose strides are open only along axes of one element, or if it has no elements."""
        return x if min(x.shape, default=2) > 1 else self.row_major(x)

    # Bad values

    @helper
    def misplaced(self, seed, shape, extent, is_bad):
        """As `places`, and one may be out of range. Only some operations take -1."""
        random = self._random(seed, shape)
        values = random.integers(0, extent, tuple(shape))
        if is_bad and values.size:
            values.flat[random.integers(values.size)] = random.choice(
                [extent, extent, -extent - 1, -1, 2**32, -(2**40)]
            )
        return self.T.tensor(values)

    @helper
    def divisors(self, seed, shape, dtype, is_bad):
        """Not -1, by which the lowest integer cannot be divided in C."""
        random = self._random(seed, shape)
        values = random.choice([1, 2, 3, -2, -3], tuple(shape))
        if is_bad and values.size:
            values.flat[random.integers(values.size)] = 0
        return self.T.tensor(values.astype(dtype_name(dtype)))

    @helper
    def computed(self, x):
        """The same integers, from more calls than the host follows."""
        for _ in range(known.MAX_NODES // 2 + 1):
            x = x.neg().neg()
        return x
