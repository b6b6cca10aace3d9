"""Subscripts, gathers, scatters, masks and sets, beside PyTorch."""

import numpy as np
import pytest
from oracle import compare, computed, noise, raised

import lazygrad
from lazygrad.core import deferred_checks
from lazygrad.ops.indexing import subscripts

# Each indexes a tensor of shape (3, 4, 5), and names no element twice.
KEYS = {
    "ints": lambda T: (1, -2, np.int64(3)),
    "slices": lambda T: (slice(-2, 9), slice(None), slice(1, None, 3)),
    "an empty slice": lambda T: (slice(None), slice(3, 1)),
    "None and Ellipsis": lambda T: (None, ..., None, 2),
    "nothing": lambda T: (),
    "a 0-dim tensor": lambda T: (slice(T.tensor(1), None), T.tensor(-1)),
    "a list": lambda T: [2, -3],
    "an empty list": lambda T: (0, []),
    "an array and a range": lambda T: (np.array([[0], [2]], np.int32), range(3)),
    "neighbouring tensors": lambda T: (..., T.tensor([[0], [-1]]), T.tensor([4, 0, 1])),
    "separated tensors": lambda T: (T.tensor([2, 0]), slice(1, 3), T.tensor([1, 1])),
    "tensors around None": lambda T: (slice(None), [0, 1], None, [2, 3]),
    "an int apart from a list": lambda T: (1, slice(None), [0, 3]),
    "a mask of two dimensions": lambda T: (slice(None), T.arange(20).view(4, 5) % 3 == 0),
    "a mask and a list": lambda T: ([True, False, True], ..., [4, 1]),
    "True": lambda T: (0, True),
    "False": lambda T: (..., False),
}


def at(T, *indices):
    return T.tensor(indices)


# Each takes a tensor of shape (3, 4).
OPERATIONS = {
    "repeated indices": lambda T, x: x[at(T, 2, -1, 0, 2)],
    "gather": lambda T, x: x.gather(1, at(T, [3, 3, 0], [1, 2, 1])),
    "index_select": lambda T, x: x.index_select(-1, at(T, 3, 0, 3)),
    "take": lambda T, x: x.T.take(at(T, [-1, 4], [4, 0])),
    "take_along_dim": lambda T, x: x.take_along_dim(at(T, [2, 0, 2]), 1),
    "scatter": lambda T, x: x.scatter(0, at(T, [2, 0, 1, 1]), x[:1] * 2).scatter(1, at(T, [3]), 7),
    "scatter_add": lambda T, x: x.scatter_add(1, at(T, [0, 0], [3, 1]), x[1:, 2:]),
    "index_add": lambda T, x: x.index_add(0, at(T, 1, 1), x[:2], alpha=0.5),
    "index_copy and index_fill": lambda T, x: x.index_copy(1, at(T, 3), x[:, :1]).index_fill(0, at(T, 2, 2), x[0, 0]),
    "index_put": lambda T, x: x.index_put((at(T, 0, 0, -1), at(T, 1, 1, 2)), x[1, :3], accumulate=True),
    "masked_select": lambda T, x: x.masked_select(at(T, True, False, True, True)),
    "masked_scatter": lambda T, x: x.masked_scatter(at(T, [True], [False], [True]), x.T),
}
ERRORS = [
    lambda T, x: x[3],
    lambda T, x: x[:, -5],
    lambda T, x: x[0, 0, 0],
    lambda T, x: x[::-1],
    lambda T, x: x[1.0],
    lambda T, x: x[T.ones(2)],
    lambda T, x: x[[0, 3]],
    lambda T, x: x[[0, 1], [0, 1, 2]],
    lambda T, x: x[at(T, True, False)],
    lambda T, x: x[at(T, -4)].tolist(),
    lambda T, x: x.__setitem__(0, T.ones(3)),
    lambda T, x: x.__setitem__(0, [1, 2, 3, 4]),
    lambda T, x: x.__setitem__([0, 1], T.ones(3, 4)),
    lambda T, x: x.__setitem__([0, 1], T.ones(4).double()),
    lambda T, x: x.byte().__setitem__([0], 300),
    lambda T, x: x.gather(0, at(T, 0)),
    lambda T, x: x.gather(0, T.zeros(1, 4)),
    lambda T, x: x.scatter(0, at(T, [0, 1]), T.ones(1, 1)),
    lambda T, x: x.scatter_reduce(0, at(T, [0]), x, "median"),
    lambda T, x: x.index_add(0, at(T, 0), x),
    lambda T, x: x.masked_select(x),
    lambda T, x: x.masked_scatter(x > 0, T.ones(11)).tolist(),
]


@pytest.mark.parametrize("name", KEYS)
def test_reads_and_writes_at_a_key(name):
    def program(T, device):
        x, key = noise(T, device, 3, 4, 5), KEYS[name](T)
        taken = x[key]
        x[key] = noise(T, device, *taken.shape, seed=1)
        x[key] += 10
        return taken, x

    compare(program)


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name, device):
    def program(T, device):
        x = noise(T, device, 3, 4, grad=True)
        y = OPERATIONS[name](T, x)
        return y, T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program, device)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_reduce(reduce, include_self):
    def program(T, device):
        x, source, index = noise(T, device, 3, grad=True), noise(T, device, 4, grad=True, seed=1), at(T, 2, 0, 2, 2)
        y = x.scatter_reduce(0, index, source, reduce, include_self=include_self)
        whole = at(T, -3, 1, 2).scatter_reduce_(0, index, at(T, -7, 2, 1, -1), reduce, include_self=include_self)
        return y, whole, T.autograd.grad(y.sum(), (x, source))

    compare(program)


def test_two_orders_of_gradient_pass_a_write_at_tensor_indices(device):
    def program(T, device):
        w = noise(T, device, 3, 4, grad=True)
        x = w * w
        x[1:, at(T, 3, 0)] = w[at(T, 0, 0), :2]
        x[w > 0.5] = 2
        (first,) = T.autograd.grad((x * x).sum(), w, create_graph=True)
        return first, T.autograd.grad(first.sum(), w)

    compare(program, device)


def test_an_assigned_value_is_cast_and_may_have_leading_ones():
    def program(T, device):
        x = T.zeros(3, 2, dtype=T.int32)
        x[0], x[1], x[[2]] = T.full((1, 1, 2), 2.7), -1.5, T.ones(1, 1, 1, 2, dtype=T.int32)
        return x

    compare(program)


def test_nonzero_and_sets():
    def program(T, device):
        x, none = at(T, [2.0, 0.0, 2.0], [-0.0, 5.0, -0.0]), T.zeros(2, 0)
        found = x.nonzero(), x.nonzero(as_tuple=True), none.nonzero(), T.tensor(3).nonzero()
        distinct = x.unique(return_inverse=True, return_counts=True), x.unique(True, True, True, 1), none.unique()
        return found, distinct, x.unique_consecutive(True, True), T.isin(x, at(T, 5, 0)), T.isin(x, none, invert=True)

    compare(program)


@pytest.mark.parametrize("case", range(len(ERRORS)))
def test_errors_have_pytorchs_class(case):
    def program(T, device):
        error = raised(lambda: ERRORS[case](T, T.ones(3, 4)))
        assert error
        return error

    compare(program)


@pytest.mark.parametrize("error", [IndexError, RuntimeError])
@pytest.mark.parametrize("index", [-1, 3, 1 << 40])
def test_an_index_out_of_range_is_raised_by_a_read_with_its_line(index, error, device):
    x = lazygrad.zeros(3, device=device).scatter(0, computed(lazygrad, [index], device), 1.0)
    with pytest.raises(error, match=r"scatter: an index is out of bounds.*test_indexing\.py:\d+"):
        x.tolist()


def test_filling_under_a_mask_reads_nothing(monkeypatch):
    x = lazygrad.arange(6.0, device="cpu").view(2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(deferred_checks.recorder, "download", None)
        x[x > 4] = 9
        x[:, x[0] < 1] = x[1, 1]
    assert x.tolist() == [[4, 1, 2], [4, 4, 9]]


def test_a_moving_slice_is_traced_once():
    x = lazygrad.arange(40, device="cpu").view(10, 4)
    subscripts._slice.traced_ops.clear()
    assert [x[i : i + 2, i % 4].tolist() for i in range(8)] == [[4 * i + i % 4, 4 * i + 4 + i % 4] for i in range(8)]
    assert len(subscripts._slice.traced_ops) == 1


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_an_excluded_element_that_ties_takes_its_share_of_a_scattered_gradient(reduce):
    def program(T, device):
        x, source = T.zeros(4, requires_grad=True), T.tensor([0.0, 0, 0, 1, 1], requires_grad=True)
        y = x.scatter_reduce(0, T.tensor([0, 0, 1, 2, 2]), source, reduce, include_self=False)
        return y, T.autograd.grad(y.sum(), (x, source))

    compare(program)
