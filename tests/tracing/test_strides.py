"""Strides decide what aliases, so a replay needs operands with those of its trace, and gives its results theirs."""

import pytest
from jitted import jitted
from oracle import compare, noise


def test_a_write_through_contiguous_reaches_only_a_contiguous_operand(device):
    def program(T, device):
        f, seen = jitted(T, lambda x: x.contiguous().div_(2), most=2), []
        for n in range(6):
            x = noise(T, device, 3, 3, seed=n)
            x = x.T * 1 if n % 2 else x
            seen += [f(x), x]
        return seen

    compare(program, device)


def test_results_and_gradients_have_their_strides():
    def program(T, device):
        w = (noise(T, device, 3, 2).T * 1).requires_grad_()

        def body(x):
            w.grad = None
            (w * x.T).sum().backward()
            return x.T * 2

        f = jitted(T, body, most=1)
        return [(f(noise(T, device, 3, 2, seed=n)).stride(), w.grad.stride()) for n in range(4)]

    compare(program)


READS = {
    "the offset": lambda x: x * x.storage_offset(),
    "as_strided": lambda x: x.as_strided((2,), (1,), 1) + x.as_strided((2,), (2,)),
    "another dtype": lambda x: x.view(x.long().dtype).view(x.dtype) * 1,
}


@pytest.mark.parametrize("name", READS)
def test_a_function_that_reads_where_a_view_starts(name):
    def program(T, device):
        data = noise(T, device, 12)
        given, taken = jitted(T, READS[name], most=3), jitted(T, lambda at: READS[name](data.narrow(0, at, 4)), most=3)
        return [(given(data[at : at + 4]), taken(at)) for at in (0, 2, 4, 2, 0, 4)]

    compare(program)


def test_storage_that_grows():
    def program(T, device):
        add, grow, seen = jitted(T, lambda x: x.add_(1) * 2), jitted(T, lambda x: x.resize_(4).fill_(7) + 1), []
        for n in range(8):
            x = noise(T, device, 2, seed=n)
            old = x.detach()
            seen += [add(old)] if n % 2 else []
            seen += [grow(x), old.clone(), add(old), x.clone(), add(x), old]
        return seen

    compare(program)
