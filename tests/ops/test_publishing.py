"""The methods that the files of operations define reach `Tensor`, with the effects that they state."""

import collections
import sys

import pytest
from oracle import compare

import lazygrad

METHOD_CLASSES = [
    x
    for name, module in list(sys.modules.items())
    if name.startswith("lazygrad.ops.")
    for x in vars(module).values()
    if isinstance(x, type) and x.__module__ == name and x.__name__.endswith("Methods")
]


def test_each_class_of_methods_is_a_base_of_tensor():
    assert METHOD_CLASSES
    assert [x for x in METHOD_CLASSES if not issubclass(lazygrad.Tensor, x)] == []


def test_no_base_hides_a_method_of_another():
    counts = collections.Counter(name for base in lazygrad.Tensor.__mro__[1:] for name in vars(base))
    assert [name for x in METHOD_CLASSES for name in vars(x) if counts[name] > 1 and not name.startswith("_")] == []


WRITES_TO_WINDOWS = {
    "exp_": lambda T, x: x.exp_(),
    "elu_": lambda T, x: T.nn.functional.elu_(x),
    "index_fill_": lambda T, x: x.index_fill_(0, T.tensor([1]), 7),
    "index_put_": lambda T, x: x.index_put_((T.tensor([1]),), T.tensor(7.0)),
    "scatter_": lambda T, x: x.scatter_(0, T.tensor([[1, 2]]), 7),
}


@pytest.mark.parametrize("write", WRITES_TO_WINDOWS.values(), ids=WRITES_TO_WINDOWS)
def test_elementwise_and_replacing_writes_take_overlapping_windows(write):
    def program(T, device):
        signal = T.arange(-3.0, 1.0)
        write(T, signal.unfold(0, 2, 1))
        return signal

    compare(program)


def test_an_argument_that_makes_a_write_combine_has_it_refused_on_overlapping_windows():
    x, index, one = lazygrad.zeros(4).unfold(0, 2, 1), lazygrad.tensor([1]), lazygrad.tensor(1.0)
    for write in (
        lambda: x.index_put_((index,), one, True),
        lambda: x.index_put_((index,), one, accumulate=True),
        lambda: x.scatter_(0, index[None], 1.0, reduce="add"),
    ):
        with pytest.raises(NotImplementedError, match="overlap"):
            write()
