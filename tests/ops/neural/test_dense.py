"""The linear layer, embeddings and one-hot rows, beside PyTorch's."""

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare, noise


def test_linear(device):
    check(lambda T, F, *operands: F.linear(*operands), (2, 3, 5), (4, 5), (4,), device=device)


@pytest.mark.parametrize("shapes", [[(5,), (4, 5), (4,)], [(3, 5), (5,)], [(3, 0), (2, 0), (2,)]])
def test_linear_of_vectors_and_of_nothing(shapes):
    check_twice(lambda T, F, *operands: F.linear(*operands), *shapes)


def test_embedding_with_repeats_and_a_padding_row(device):
    check(lambda T, F, w: F.embedding(T.tensor([[4, 1, 4], [0, 3, 3]]), w, padding_idx=-2), (5, 3), device=device)


def test_embedding_scales_gradients_by_frequency():
    check(lambda T, F, w: F.embedding(T.tensor([2, 2, 0, 2]), w, scale_grad_by_freq=True), (4, 3))


def test_embedding_shrinks_only_the_rows_that_it_reads():
    def program(T, device):
        table = noise(T, device, 6, 4, grad=True)
        return functional(T).embedding(T.tensor([1, 4, 1]), table, max_norm=1.5, norm_type=3.0), table

    compare(program)


def test_one_hot():
    compare(lambda T, _: [functional(T).one_hot(T.tensor([[2, 0], [3, 3]]), classes) for classes in (-1, 6)])


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, w: F.linear(T.ones(2, 4), w),
        lambda T, F, w: F.linear(T.ones(2, 3).double(), w),
        lambda T, F, w: F.linear(T.ones(2, 3), w, T.ones(3)),
        lambda T, F, w: F.embedding(T.tensor([5]), w),
        lambda T, F, w: F.embedding(T.tensor([-1]), w),
        lambda T, F, w: F.embedding(T.tensor([1.0]), w),
        lambda T, F, w: F.embedding(T.tensor([1]), w, padding_idx=5),
        lambda T, F, w: F.one_hot(T.tensor([3]), 3),
        lambda T, F, w: F.one_hot(T.tensor([-1, 2])),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (5, 3))


def test_the_first_of_a_bags_equal_maxima_gets_the_gradient():
    def program(T, device):
        table = T.tensor([[0.0, 1], [0, 1], [-1, 1], [0, 2]], requires_grad=True)
        words, offsets = T.tensor([2, 1, 0, 3, 3, 1, 2]), T.tensor([0, 3, 3, 6])
        bags = functional(T).embedding_bag(words, table, offsets, mode="max", padding_idx=2)
        return bags, T.autograd.grad(bags, table, noise(T, device, 4, 2))

    compare(program)
