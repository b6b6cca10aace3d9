"""The passes for a GPU's large products, which are made to take small ones on any device."""

import gc

import pytest
import torch
from oracle import assert_same, compare, noise

import lazygrad
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.runtime.counters import counters
from lazygrad.schedule.fusion import activations, profit
from lazygrad.schedule.lowering import pieces, storage
from lazygrad.schedule.rewrites import chunks, projections


def products(*tensors):
    return sum(k.name.startswith("gemm") for k in lazygrad.kernels(*tensors))


def extra_peak(tensors):
    gc.collect()  # or earlier tests' tensors could be freed meanwhile, and hide the peak
    before = counters.peak_bytes = counters.bytes_in_use
    lazygrad.realize(*tensors)
    return counters.peak_bytes - before


def leaves(T, device, *shapes, dtype=None):
    found = [(noise(T, device, *shape, dtype=dtype, seed=n) / 4).requires_grad_() for n, shape in enumerate(shapes)]
    if T is lazygrad:
        T.realize(*found)
    return found


# Projections


@pytest.fixture
def joining(monkeypatch):
    monkeypatch.setattr(projections, "pays", lambda *_: True)


def projected(T, device, length=12, amp=False, biased=(True, False, True), keeps=False):
    """The gradients of three layers of different widths that read one input, as a residual connection does."""
    shapes = (2, length, 24), (32, 24), (16, 24), (16, 24), (32,), (16,), (16,)
    x, *parameters = leaves(T, device, *shapes, dtype=None if amp else "bfloat16")
    weights, biases = parameters[:3], [b if has else None for b, has in zip(parameters[3:], biased, strict=True)]
    with T.autocast(x.device.type, T.bfloat16, enabled=amp):
        ys = [T.nn.functional.linear(x, w, b) for w, b in zip(weights, biases, strict=True)]
    loss = sum((y.float() * (n + 1)).sin().sum() for n, y in enumerate(ys)) + (x * x).float().sum()
    return T.autograd.grad(loss / 8, [x, *weights, *(b for b in biases if b is not None), *ys[1 : 1 + keeps]])


@pytest.mark.parametrize("amp", [False, True])
def test_layers_with_one_input_share_their_gradients_products(amp, device, joining):
    assert products(*projected(lazygrad, device, amp=amp)) == 3 + 4
    compare(lambda T, device: projected(T, device, amp=amp), device, rtol=2e-2, atol=1e-2)


def test_joined_layers_take_changing_sizes(joining):
    for length in (5, 9, 14, 1):
        compare(lambda T, device: projected(T, device, length), rtol=2e-2, atol=1e-2)  # noqa: B023


def test_a_layer_whose_results_gradient_is_read_stays_apart(joining):
    assert products(*projected(lazygrad, "cpu", keeps=True)) > 3 + 4
    compare(lambda T, device: projected(T, device, keeps=True), rtol=2e-2, atol=1e-2)


def test_the_gradients_of_attention_without_a_batch_are_not_taken_for_layers(joining):
    def gradients(T, device):
        q, *others = leaves(T, device, *[(16, 8)] * 5, dtype="bfloat16")
        first, second = ((q @ k.T * 8).softmax(-1) @ v for k, v in (others[:2], others[2:]))
        return T.autograd.grad((first + second).float().sin().sum(), others)

    names = [x.name for x in lazygrad.kernels(*gradients(lazygrad, "cpu"))]
    compare(gradients, rtol=2e-2, atol=2e-2)
    assert sum(x.startswith("attention") for x in names) == 4


def test_layers_share_the_cast_of_their_input_after_the_forward_pass_has_run(joining):
    x, *weights = leaves(lazygrad, "cpu", (20, 24), (16, 24), (16, 24), (16, 24))
    with lazygrad.autocast("cpu", lazygrad.bfloat16):
        hidden = x.softmax(-1)
        q, k, v = (lazygrad.nn.functional.linear(hidden, w) for w in weights)
    loss = (q * k * v).sum().realize()
    assert products(*lazygrad.autograd.grad(loss, weights)) == 1


def headed(T, device, length=12, biased=(True, False, True), turns=1):
    """Attention whose queries, keys and values come from three layers under autocast, and its gradients."""
    x, *parameters = leaves(T, device, (2, length, 32), (32, 32), (16, 32), (16, 32), (32,), (16,), (16,))
    weights, biases = parameters[:3], [b if has else None for b, has in zip(parameters[3:], biased, strict=True)]
    F, y = T.nn.functional, x
    with T.autocast(x.device.type, T.bfloat16):
        for _ in range(turns):
            q, k, v = (
                F.linear(y, *x).unflatten(-1, (-1, 16)).transpose(1, 2) for x in zip(weights, biases, strict=True)
            )
            y = y + F.scaled_dot_product_attention(q + q.flip(-1), k, v, enable_gqa=True).transpose(1, 2).flatten(2)
    gradients = T.autograd.grad(y.square().mean(), [x, *weights, *(b for b in biases if b is not None)])
    return [x / x.abs().max() for x in (y.detach(), *gradients)]  # rounding errors scale with the largest


def test_layers_that_are_split_into_heads_share_their_forward_product(device, gpu_schedules, request, monkeypatch):
    apart = products(*headed(lazygrad, device))
    request.getfixturevalue("joining")
    monkeypatch.setattr(pieces, "MIN_PIECE", 0)
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    assert products(*headed(lazygrad, device)) <= apart - 2
    compare(headed, device, rtol=0, atol=2e-2)


@pytest.mark.parametrize("options", [{"biased": (False,) * 3}, {"turns": 3}], ids=str)
def test_joined_forward_products_take_changing_sizes(options, request, monkeypatch):
    apart = {length: lazygrad.realize(*headed(lazygrad, "cpu", length, **options)) for length in (5, 9, 14)}
    request.getfixturevalue("joining")
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    for length, wanted in apart.items():
        joined = lazygrad.realize(*headed(lazygrad, "cpu", length, **options))
        assert all((a - b).abs().max() < 1e-2 for a, b in zip(joined, wanted, strict=True))


def test_a_layer_whose_result_is_kept_stays_apart(joining):
    def results(kept):
        x, *weights = leaves(lazygrad, "cpu", (20, 24), (32, 24), (32, 24), (32, 24))
        with lazygrad.no_grad(), lazygrad.autocast("cpu", lazygrad.bfloat16):
            hidden = x.sin()
            q, k, v = (lazygrad.nn.functional.linear(hidden, w).view(20, 2, 16) for w in weights)
        return (q * k, v) if kept else (q * k * v,)

    assert [products(*results(kept)) for kept in (False, True)] == [1, 2]


def test_a_gpu_writes_each_piece_of_a_large_operand_without_selecting():
    a, b, w = lazygrad.realize(*(lazygrad.empty(*x) for x in ((2048, 64), (2048, 128), (192, 64))))
    copy, _ = lazygrad.kernels(lazygrad.cat([a.flip(1) + a, b.exp()], 1) @ w, backend="cuda")
    assert copy.name.startswith("bundle")


# Aligned copies


@pytest.mark.parametrize("roles", ["both operands", "keys and values", "keys and a bias"])
def test_a_broadcast_value_is_copied_for_each_of_its_roles(roles):
    q, x, square = lazygrad.realize(
        *(lazygrad.empty(*shape, dtype=lazygrad.bfloat16) for shape in ((2048, 64), (2048, 64), (1024, 1024)))
    )
    rows, k = square[:1].expand_as(square), x[:, :1].expand_as(x)
    result = {
        "both operands": lambda: rows @ rows.T,
        "keys and values": lambda: (q @ k.T).softmax(-1) @ k,
        "keys and a bias": lambda: (q @ k.T + x[:, 0]).softmax(-1) @ q,
    }[roles]()
    copy, product = lazygrad.kernels(result, backend="cuda")
    assert copy.name == "map_align" and "wgmma" in product.source


# Chunks


@pytest.fixture
def chunking(monkeypatch):
    monkeypatch.setattr(chunks, "applies", lambda target: True)
    monkeypatch.setattr(chunks, "MIN_BYTES", 0)
    monkeypatch.setattr(storage, "MIN_RELEASED", 0)


def classified(T, device, batch=(4, 64), after=lambda loss, logits: loss.mean(), **options):
    x, weight, bias = leaves(T, device, (*batch, 8), (1031, 8), (1031,))
    logits = T.nn.functional.linear(x, weight, bias).view(-1, 1031)
    labels = T.tensor([n * 7 % 1031 if n % 5 else -100 for n in range(len(logits))], device=device)
    loss = after(T.nn.functional.cross_entropy(logits, labels, **options), logits)
    return loss.detach(), *T.autograd.grad(loss, [x, weight, bias])


def test_logits_are_never_whole(device, request, monkeypatch):
    whole = extra_peak(classified(lazygrad, device))
    request.getfixturevalue("chunking")
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    results = classified(lazygrad, device)
    assert products(*results) == 4 * 3 and extra_peak(results) < whole / 2
    compare(classified, device)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"batch": (1, 255), "label_smoothing": 0.1}, 3),
        ({"batch": (256,), "reduction": "none", "after": lambda loss, _: (loss * loss).sum()}, 4),
        ({"after": lambda loss, logits: loss + logits.logsumexp(-1).square().mean()}, 4),
        ({"batch": (7, 37)}, 1),
        ({"after": lambda loss, _: loss * loss}, 1),  # its gradient needs every row's loss
        ({"after": lambda loss, logits: loss + logits.softmax(0).square().sum()}, 1),
        ({"after": lambda loss, logits: loss + logits.flip(0)[:, 0].sin().sum()}, 1),
    ],
)
def test_only_work_on_single_rows_is_cut(options, count, chunking):
    assert products(*classified(lazygrad, "cpu", **options)) == 3 * count
    compare(lambda T, device: classified(T, device, **options), atol=1e-4)


def test_the_weights_gradient_is_summed_in_place_by_the_chunks_products():
    x, weight, labels = lazygrad.realize(
        *(lazygrad.empty(*shape, dtype=lazygrad.bfloat16) for shape in ((8192, 64), (65536, 64))),
        lazygrad.zeros(8192, dtype=lazygrad.int64),
    )
    loss = lazygrad.nn.functional.cross_entropy(lazygrad.nn.functional.linear(x, weight.requires_grad_()), labels)
    names = [x.name for x in lazygrad.kernels(*lazygrad.autograd.grad(loss, weight), backend="cuda")]
    assert [x for x in names if "linear_grad" in x] == ["gemm_linear_grad"] * 4


def test_a_running_sum_of_products_is_right_in_place(device, gpu_schedules, chunking, monkeypatch):
    monkeypatch.setattr(profit, "MIN_CONTINUED_SUM", 0)
    compare(lambda T, device: classified(T, device, (4, 32)), device)


def test_chunks_give_way_to_changing_sizes(chunking):
    for length in (64, 60, 71):
        compare(lambda T, device: classified(T, device, (4, length)))  # noqa: B023


# Activations


def layered(T, device, gated):
    x, *weights = leaves(T, device, (256, 16), *[(96, 16), (96, 16), (16, 96)] * 4)
    F, hidden = T.nn.functional, x
    for up, gate, down in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
        inner = F.silu(F.linear(hidden, gate)) * F.linear(hidden, up) if gated else F.gelu(F.linear(hidden, up))
        hidden = F.linear(inner, down) / 2
    return T.autograd.grad(hidden.square().mean(), [x, *weights[::3], *weights[2::3]])


@pytest.mark.parametrize("gated", [False, True])
def test_activations_are_written_again_by_their_gradients_kernel(gated, device, monkeypatch):
    kept = layered(lazygrad, device, gated)
    count, peak = len(lazygrad.kernels(*kept)), extra_peak(kept)
    monkeypatch.setattr(activations, "applies", lambda target: True)
    monkeypatch.setattr(activations, "MIN_BYTES", 0)
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    again = layered(lazygrad, device, gated)
    assert len(lazygrad.kernels(*again)) == count and extra_peak(again) <= peak - 2 * 256 * 96 * 4
    assert all(map(lazygrad.equal, kept, again))
    assert_same(again, layered(torch, "cpu", gated))
