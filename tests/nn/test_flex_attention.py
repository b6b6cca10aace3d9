"""`flex_attention` beside attention from whole matrices, since PyTorch's own has no gradient on a CPU."""

import math

import pytest
import torch
from oracle import assert_same, noise

import lazygrad
from lazygrad.nn.attention import flex_attention as flex


def operands(T):
    shapes = (2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8), (4,)
    return [noise(T, "cpu", *shape, grad=True, seed=seed) for seed, shape in enumerate(shapes)]


def documents(T):
    owner = T.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1]], device="cpu")
    return flex.and_masks(lambda b, h, q, k: q > k, lambda b, h, q, k: owner[b, q] == owner[b, k]), owner


@pytest.mark.parametrize("modifies_scores", [False, True])
def test_documents_with_a_learned_bias(modifies_scores):
    (q, k, v, slopes), owner = (theirs := operands(torch)), documents(torch)[1]
    gap = torch.arange(5)[:, None] - torch.arange(6)
    scores = q @ k.repeat_interleave(2, 1).mT / math.sqrt(8)
    scores = scores.tanh() + slopes[:, None, None] * gap if modifies_scores else scores
    is_hidden = (gap <= 0) | (owner[:, None, :5, None] != owner[:, None, None])
    want = scores.masked_fill(is_hidden, -1e30).softmax(-1).masked_fill(is_hidden, 0) @ v.repeat_interleave(2, 1)

    ours, count = operands(lazygrad), 3 + modifies_scores
    mask = flex.create_block_mask(documents(lazygrad)[0], 2, None, 5, 6, "cpu")
    score_mod = (lambda s, b, h, q, k: s.tanh() + ours[3][h] * (q - k)) if modifies_scores else None
    got = flex.flex_attention(*ours[:3], score_mod, mask, enable_gqa=True)
    assert_same(got, want)
    gradients = lazygrad.autograd.grad(got.square().sum(), ours[:count])
    assert_same(gradients, torch.autograd.grad(want.square().sum(), theirs[:count]))


def test_masks_and_auxiliary_results():
    from torch.nn.attention import flex_attention as original

    def causal(b, h, q, k):
        return q >= k

    ours, theirs = (F.create_block_mask(causal, None, None, 5, 6, "cpu", 2) for F in (flex, original))
    assert_same((ours.to_dense(), ours.sparsity(), ours.shape), (theirs.to_dense(), theirs.sparsity(), theirs.shape))
    q, k, v = (x[:, :2].detach() for x in operands(lazygrad)[:3])
    _, aux = flex.flex_attention(q, k, v, block_mask=ours, scale=1.0, return_aux=flex.AuxRequest(True, True))
    scores = torch.tensor((q @ k.mT).tolist()).masked_fill(torch.ones(5, 6).triu(1) > 0, -math.inf)
    assert_same(aux, (scores.logsumexp(-1), scores.amax(-1)))
    with pytest.raises(ValueError, match="lengths"):
        flex.flex_attention(k, k, v, block_mask=ours)
