"""The ways in which attention is written become the primitive, and what only looks like it does not."""

import math

import pytest
import torch
from attention_checks import QKV, check, future, inputs, is_fused, pending_nodes
from layer_checks import functional
from oracle import assert_same, compare, noise

import lazygrad
from lazygrad.graph.ops import Op


def soft_capped(T, q, k, v):
    scores = 3 * T.tanh(q @ k.transpose(-1, -2) / (3 * math.sqrt(8)))
    return scores.masked_fill(future(T), -math.inf).softmax(-1) @ v


def nano_gpt(T, q, k, v):
    allowed = T.tril(T.ones(9, 9)).view(1, 1, 9, 9)
    att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(allowed[:, :, :5, :7] == 0, float("-inf"))
    return T.nn.Dropout(0.0)(functional(T).softmax(att, dim=-1)) @ v


def llama(T, q, k, v):
    k, v = (x[:, :, None].expand(2, 2, 2, 7, -1).reshape(2, 4, 7, -1) for x in (k, v))
    mask = T.full((5, 9), T.finfo(q.dtype).min, dtype=q.dtype).triu(3)[None, None].expand(2, 1, -1, -1)
    weights = T.matmul(q, k.transpose(2, 3)) * 8**-0.5 + mask[:, :, :, :7]
    weights = functional(T).softmax(weights, dim=-1, dtype=T.float32).to(q.dtype)
    return T.matmul(weights, v).transpose(1, 2).contiguous()


def gpt2(T, q, k, v, head_mask):
    weights = T.matmul(q, k.transpose(-1, -2)) / T.full([], 8**0.5)
    weights = T.where(~future(T), weights.to(weights.dtype), T.full([], T.finfo(weights.dtype).min))
    return T.matmul(T.nn.Softmax(-1)(weights).type(v.dtype) * head_mask, v)


def bart(T, q, k, v, bias, head_mask):
    q, k, v = (x.flatten(0, 1) for x in (q * 0.3, k, v))
    weights = (T.bmm(q, k.transpose(1, 2)).view(2, 3, 5, 7) + bias).view(6, 5, 7).softmax(-1)
    return T.bmm((head_mask.view(1, -1, 1, 1) * weights.view(2, 3, 5, 7)).view(6, 5, 7), v)


def bloom(T, q, k, v, slopes):
    scores = (slopes * T.arange(7)).baddbmm(q, k.permute(0, 2, 1), beta=0.5, alpha=0.3)
    return T.bmm(scores.float().softmax(-1).type_as(v), v)


def in_place(T, q, k, v, bias):
    scores = (q @ k.mT).view(6, 5, 7)
    scores /= 3
    scores += bias
    scores.masked_fill_(future(T), -1e9)
    return scores.view(2, 3, 5, 7).softmax(3) @ v


def alibi(T, q, k, v, slopes, temperature):
    distance = (T.arange(5)[:, None] - T.arange(7)).abs()
    return T.softmax(q @ k.mT * temperature.exp() - slopes[:, None, None] * distance, -1) @ v


def einsum(first, second):
    return lambda T, q, k, v: T.einsum(second, T.einsum(first, q, k).softmax(-1), v)


def plain(T, q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def with_scores(change):
    return lambda T, q, k, v, *more: change(T, q @ k.mT, *more).softmax(-1) @ v


def with_weights(change):
    return lambda T, q, k, v, *more: change(T, (q @ k.mT).softmax(-1), *more) @ v


LLAMA = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)
SQUARE = (2, 5, 8), (2, 5, 8), (2, 5, 4)
ATTENTION = {
    "nanoGPT": (nano_gpt, QKV),
    "Llama": (llama, LLAMA),
    "GPT-2": (gpt2, (*QKV, (3, 1, 1))),
    "BART": (bart, (*QKV, (2, 1, 5, 7), (3,))),
    "BLOOM": (bloom, ((6, 5, 8), (6, 7, 8), (6, 7, 4), (6, 1, 1))),
    "in place": (in_place, (*QKV, (5, 7))),
    "ALiBi and a temperature": (alibi, (*QKV, (3,), ())),
    "mm": (lambda T, q, k, v: q.mm(k.t()).softmax(1).mm(v), ((5, 8), (7, 8), (7, 4))),
    "one query": (plain, ((2, 3, 1, 8), *QKV[1:])),
    "broadcast batches": (plain, ((3, 5, 8), (1, 1, 7, 8), (2, 1, 7, 4))),
    "heads last": (einsum("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"), ((2, 5, 3, 8), (2, 7, 3, 8), (2, 7, 3, 4))),
    "grouped heads": (einsum("ghqd,gkd->hgqk", "hgqk,gkd->gdhq"), ((2, 3, 5, 8), (2, 7, 8), (2, 7, 4))),
    "weights second": (lambda T, q, k, v: T.einsum("...kd,...qk", v, (q @ k.mT).softmax(-1)), QKV),
    "scores used twice": (with_scores(lambda T, s: T.where(s > 0, s, 0.2 * s).clamp(max=2)), QKV),
    "straight through": (with_scores(lambda T, s: s + (s.tanh() - s).detach()), QKV),
    "less the amax": (with_scores(lambda T, s: s - s.amax(-1, keepdim=True).detach()), QKV),
    "less the max": (with_scores(lambda T, s: s - s.max(-1, keepdim=True)[0].detach()), QKV),
    "two products": (with_scores(lambda T, s, a, b: s + a @ b), (*QKV, (5, 2), (2, 7))),
    "a bias with more axes": (with_scores(lambda T, s, b: s + b), ((5, 8), (7, 8), (7, 4), (2, 5, 7))),
    "divided weights": (with_weights(lambda T, p, x: (p / x.exp()).transpose(0, 1).transpose(0, 1)), (*QKV, (7,))),
}
LOOKALIKES = {
    "softmax over queries": (lambda T, q, k, v: (q @ k.mT).softmax(-2) @ v, SQUARE),
    "transposed weights": (with_weights(lambda T, p: p.mT), SQUARE),
    "symmetric scores": (with_scores(lambda T, s: s + s.mT), SQUARE),
    "summed over queries": (einsum("bqd,bkd->bqk", "bqk,bqd->bkd"), SQUARE),
    "squared weights": (with_weights(lambda T, p: p * p), SQUARE),
    "shifted weights": (with_weights(lambda T, p: p + 1), SQUARE),
    "inverted weights": (with_weights(lambda T, p: 1e-6 / (p * 1)), SQUARE),
    "top k": (with_scores(lambda T, s: s.masked_fill(s < s.topk(2).values[..., 1:], -math.inf)), SQUARE),
    "less the peak of each column": (with_scores(lambda T, s: s - s.amax(1, keepdim=True).detach()), SQUARE),
    "capped below the peak": (with_scores(lambda T, s: (s - s.amax(-1, keepdim=True).detach()).tanh()), SQUARE),
    "a vector of values": (plain, ((5, 8), (7, 8), (7,))),
    "a vector of queries": (plain, ((8,), (7, 8), (7, 4))),
    "wide keys": (with_scores(lambda T, s: s / 16), ((5, 257), (7, 257), (7, 4))),
    "wide values": (plain, ((5, 8), (7, 8), (7, 257))),
    "no queries": (plain, ((0, 8), (7, 8), (7, 4))),
}


def test_soft_capped_causal_attention(device):
    check(soft_capped, device=device)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    check(*ATTENTION[name])


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes(name):
    check(*LOOKALIKES[name], fused=False)


def test_integer_scores_are_left_alone():
    def program(T, device):
        q, k, v = inputs(T, device)
        return (q.long() @ k.long().mT).float().softmax(-1) @ v

    compare(program)
    assert not is_fused(program(lazygrad, "cpu"))


def test_the_larger_of_two_products_is_the_scores():
    q, k, v, a, b = inputs(lazygrad, "cpu", (*QKV, (5, 2), (2, 7)))
    out = (a @ b + q @ k.mT).softmax(-1) @ v
    assert [x.shape for x in pending_nodes(out) if x.op is Op.SCORES] == [(2, 3, 5, 7)]


def test_half_precision(device):
    check(llama, LLAMA, device=device, dtype="bfloat16", tolerance=0.04)


def test_autocast():
    def attend(T, *operands):
        with T.autocast("cpu", T.bfloat16):
            return nano_gpt(T, *operands)

    check(attend, tolerance=0.04)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    with lazygrad.device("cpu"), lazygrad.autocast("cpu"):
        layer, x = lazygrad.nn.MultiheadAttention(8, 2, 0.1, add_bias_kv=True), noise(lazygrad, "cpu", 5, 2, 8)
        out, weights = layer(x, x, x, lazygrad.zeros(2, 5).bool(), need_weights, future(lazygrad, 5, 5))
    out.sum().backward()
    assert is_fused(out, layer.in_proj_weight.grad) and (weights is not None) == need_weights


def test_scores_are_not_rounded_to_half_precision():
    q, k = lazygrad.tensor([[256.0, 1]]).half(), lazygrad.tensor([[256.0, 0], [256, 1]]).half()
    out = ((q @ k.T) * 1).softmax(-1) @ lazygrad.eye(2).half()  # 65536 and 65537
    assert out.tolist() == [pytest.approx([1 / (1 + math.e), 1 / (1 + 1 / math.e)], abs=1e-3)]


@pytest.mark.parametrize("mended", [False, True])
def test_a_fully_masked_row_is_nan_unless_the_program_mends_it(mended):
    def attend(T, q, k, v):
        mask = ~future(T, 5, 5)
        weights = (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1)
        return (weights.masked_fill(mask, 0) if mended else weights) @ v

    check(attend, SQUARE, fused=not mended)


def test_a_row_that_is_masked_before_a_division_has_even_weights_in_the_gradient_too(device, gpu_schedules):
    def attend(T, q, k, v):
        scores = (q @ k.mT).masked_fill(~future(T, 5, 5), -1e9)
        return (scores / math.sqrt(128)).softmax(-1) @ v  # times the reciprocal, -1e9 has another last bit

    check(attend, SQUARE, device=device)


def test_values_that_an_einsum_projects_keep_their_dtype():
    def program(T, device):
        q, k, v, w = inputs(T, device, (*QKV, (4, 2)), "bfloat16")
        out = T.einsum("bhqk,bhkd,de->bhqe", (q @ k.mT / 3).softmax(-1), v, w)
        out.tolist()
        return out + 1

    compare(program, rtol=0.04, atol=0.04)


@pytest.mark.parametrize("drop", ["dropout", "dropout2d"])
def test_dropout_draws_the_mask_that_the_weights_show(device, drop):
    q, k, v = operands = inputs(lazygrad, device)
    weights = getattr(functional(lazygrad), drop)((q @ k.mT).softmax(-1), 0.4)
    fused = weights @ v
    summed = (weights[..., None] * v[:, :, None]).sum(-2)
    assert is_fused(fused)
    got, want = ([out, *lazygrad.autograd.grad(out.square().sum(), operands)] for out in (fused, summed))
    assert all(lazygrad.allclose(a, b, 1e-4, 1e-4) for a, b in zip(got, want, strict=True))


def test_an_index_mask_is_part_of_the_call_so_that_none_is_saved():
    with lazygrad.device("cpu"):
        q, k, v = inputs(lazygrad, "cpu")
        soft_capped(lazygrad, q, k, v).sum().realize().backward()
    assert is_fused(q.grad) and any(x.op is Op.IOTA for x in pending_nodes(q.grad))


def test_new_numbers_need_no_new_trace_and_new_sizes_soon_no_new_kernel():
    def attend(T, length, scale):
        q, k, v = (noise(T, "cpu", 2, length, 8, seed=seed) for seed in range(3))
        return (q @ k.mT * scale).masked_fill(future(T, length, length), -math.inf).softmax(-1) @ v

    with lazygrad.device("cpu"):
        first, second = (attend(lazygrad, 9, scale)._value().inputs[0].action for scale in (0.5, 0.25))
        assert first is second
        compiled = []
        for length in (9, 10, 11, 13, 12):
            assert_same(attend(lazygrad, length, 1 / length), attend(torch, length, 1 / length))
            compiled.append(lazygrad.stats().kernels_compiled)
    assert compiled[-1] == compiled[-3]
