"""Tensors among NumPy's arrays and functions, beside PyTorch."""

import operator

import numpy as np
import pytest
import torch
from oracle import assert_same, compare, raised

import lazygrad

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # from PyTorch's side
FLOATS = np.array([[1, 2, 0.5], [3, 4, 5]], np.float32)
INTEGERS = np.array([[1, 2, 1], [3, 1, 2]])


class Column:
    """Like a pandas Series."""

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return INTEGERS[0, i]


class ColumnWithArray(Column):
    def __array__(self, dtype=None, copy=None):
        return INTEGERS[0]


def test_numpy_functions_take_tensors(device):
    def program(T, device):
        x, number = T.tensor(FLOATS), T.tensor(2.5)
        arrays = [np.asarray(x.T), np.array(x, np.float64), np.array([x, x]), np.array([number, 1]), np.stack([x, x])]
        results = [np.sin(x), np.add(FLOATS, x), np.isnan(x), np.argmax(x, axis=1), np.real(x), np.dot(x, FLOATS.T)]
        refused = [lambda: np.asarray(x.bfloat16()), lambda: np.asarray(x.clone().requires_grad_())]
        return arrays, [array.dtype for array in arrays], results, x[np.array([])], list(map(raised, refused))

    compare(program, device)


@pytest.mark.parametrize("array", [FLOATS, INTEGERS, INTEGERS.astype(np.uint16), np.array(2.0)], ids=str)
def test_arithmetic_with_an_array_is_promoted_by_numpy(array):
    def program(T, device):
        x, n = T.tensor(FLOATS), T.tensor(INTEGERS)
        y = before = x.clone()
        y += array
        return x * array, n - array, n / array, array / x, y, before, raised(lambda: operator.add(array, x))

    compare(program, rtol=1e-6)  # PyTorch's `array / x` rounds the reciprocal of x


def test_tensors_are_made_of_other_sequences_and_arrays():
    def program(T, device):
        wide, x = INTEGERS.astype(np.uint16), T.ones(2)
        made = [T.tensor(Column()), T.as_tensor(ColumnWithArray(), dtype=T.float32), T.tensor(wide, dtype=T.int32)]
        made += [x.new_tensor(wide), T.as_tensor(torch.arange(3)), T.asarray(FLOATS.__dlpack__()), T.asarray(FLOATS)]
        made += [T.asarray(bytearray(b"abcd"), dtype=T.int16), T.asarray([1.0], requires_grad=True).requires_grad]
        T.asarray(x, copy=True).add_(1)
        T.asarray(x, copy=False).add_(2)
        return made, x, raised(lambda: T.asarray(x, dtype=T.int8, copy=False)), raised(lambda: T.tensor({0: 1}))

    compare(program)


def test_matplotlib_draws_tensors():
    x, axes = lazygrad.tensor(FLOATS), pytest.importorskip("matplotlib.figure").Figure().subplots()
    [line] = axes.plot(x[0], list(x[1]))
    assert_same(line.get_xydata(), FLOATS.T)
    assert_same(axes.imshow(x).get_array().data, FLOATS)
    assert_same(axes.scatter(x[0], x[1], c=x[0]).get_offsets().data, FLOATS.T)
