"""Scaled dot-product attention, beside PyTorch's."""

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare, noise

import lazygrad


def test_causal(device):
    shapes = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)
    check(lambda T, F, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *shapes, device=device)


def test_a_row_that_sees_no_key_gives_zeros():
    def call(T, F, *qkv):
        return F.scaled_dot_product_attention(*qkv, T.tensor([[True, False, True], [False] * 3]))

    check(call, (2, 2, 4), (2, 3, 4), (2, 3, 4))


def test_grouped_query_heads_and_a_broadcast_batch():
    shapes = (2, 6, 3, 4), (1, 2, 5, 4), (1, 3, 5, 2)
    check(lambda T, F, *qkv: F.scaled_dot_product_attention(*qkv, scale=0.3, enable_gqa=True), *shapes)


@pytest.mark.parametrize("mask", [[], [(3, 5)]], ids=["no mask", "learned mask"])
def test_second_gradients(mask):
    check_twice(lambda T, F, *operands: F.scaled_dot_product_attention(*operands), (2, 3, 4), (5, 4), (5, 2), *mask)


@pytest.mark.parametrize("values", [(5, 4), (0, 3, 5, 4)])
def test_an_empty_batch_is_broadcast_unless_the_values_are_empty(values):
    check(lambda T, F, *qkv: F.scaled_dot_product_attention(*qkv), (2, 4), (0, 3, 5, 4), values, order=0)


def test_the_output_may_be_written_to():
    check(lambda T, F, *qkv: F.scaled_dot_product_attention(*qkv).mul_(2), (3, 4), (5, 4), (5, 2))


def test_dropout_drops_weights_and_its_gradient_uses_the_same_mask():
    q, v = noise(lazygrad, "cpu", 32, 4), lazygrad.eye(32, device="cpu", requires_grad=True)
    attend = functional(lazygrad).scaled_dot_product_attention
    whole, dropped = attend(q, q, v), attend(q, q, v, dropout_p=0.25)
    dropped.sum().backward()
    kept = dropped != 0
    assert 0.65 < kept.float().mean().item() < 0.85
    assert lazygrad.allclose(dropped, whole * kept / 0.75, atol=1e-6)
    assert lazygrad.allclose(v.grad[:, 0], dropped.sum(0), atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.scaled_dot_product_attention(x, x[..., :3], x),
        lambda T, F, x: F.scaled_dot_product_attention(x, x.double(), x),
        lambda T, F, x: F.scaled_dot_product_attention(x, x[:2], x[:2]),
        lambda T, F, x: F.scaled_dot_product_attention(x, x[:2], x[:2], enable_gqa=True),
        lambda T, F, x: F.scaled_dot_product_attention(x, x, x, T.ones(4, 4)),
        lambda T, F, x: F.scaled_dot_product_attention(x, x, x, T.ones(5, 5).long()),
        lambda T, F, x: F.scaled_dot_product_attention(x, x, x, 0.5),
        lambda T, F, x: F.scaled_dot_product_attention(None, x, x),
        lambda T, F, x: F.scaled_dot_product_attention(x, x, x, is_causal=None),
        lambda T, F, x: F.scaled_dot_product_attention(x, x, x, scale=T.ones(5)),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (3, 5, 4))


def test_a_query_without_heads_is_refused_even_if_there_are_no_keys():
    query, nothing = lazygrad.ones(2, 2), lazygrad.ones(1, 0, 2)
    with pytest.raises(RuntimeError, match="heads"):
        lazygrad.nn.functional.scaled_dot_product_attention(query, nothing, nothing, enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys", "width"), [(0, 5, 4), (3, 0, 4), (3, 5, 0)])
def test_attention_with_nothing_to_mix_keeps_the_batch_of_the_query(queries, keys, width):
    def program(T, device):
        operands = T.ones(1, 2, queries, 4), T.ones(3, 2, keys, 4), T.ones(3, 2, keys, width)
        return T.nn.functional.scaled_dot_product_attention(*operands)

    compare(program)
