"""Checkpointed programs give PyTorch's results, and the results that they give without checkpoints."""

import dataclasses
import importlib
import warnings

import pytest
from oracle import compare, noise, raised

import lazygrad
from lazygrad.utils.checkpoint import checkpoint, checkpoint_sequential


def checkpoint_of(T, reentrant=False):
    module = importlib.import_module(f"{T.__name__}.utils.checkpoint")
    return lambda function, *args, **kwargs: module.checkpoint(function, *args, use_reentrant=reentrant, **kwargs)


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def operands(T, device="cpu"):
    return noise(T, device, 6, 8, grad=True), noise(T, device, 8, 8, grad=True, seed=1)


def block(x, w):
    return x + (x @ w.T).tanh() @ w


def lists(tensors):
    return [x.tolist() for x in tensors]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients(device, reentrant):
    def program(T, device):
        x, w = operands(T, device)
        y = checkpoint_of(T, reentrant)(lambda x: block(x, w), x)
        y.square().sum().backward()
        return y, x.grad, w.grad

    compare(program, device, atol=1e-3)


def test_a_weight_gets_its_gradient_when_no_input_requires_one():
    def program(T, device):
        x, w = operands(T)
        checkpoint_of(T)(lambda x: block(x, w), x.detach()).sum().backward()
        return w.grad

    compare(program)


def test_nested_arguments_keywords_and_results_that_are_no_tensors():
    @dataclasses.dataclass
    class Extra:
        peak: object

    def function(pair, scale, *, tables, unused):
        h = (pair[0] @ tables["w"]).sin() * scale
        return {"h": [h.exp(), h.argmax(1)], "same": pair[0], "note": "text", "none": None}, Extra(h.amax(1))

    def program(T, device):
        x, w = operands(T)
        result, extra = checkpoint_of(T)(function, (x, T.ones(0)), 0.5, tables={"w": w}, unused=None)
        (result["h"][0].sum() + extra.peak.sum() + result["same"].sum()).backward()
        return result, x.grad, w.grad

    compare(program)


def test_checkpoints_nest():
    def program(T, device):
        run, (x, w) = checkpoint_of(T), operands(T)
        twice = lambda x: run(block, run(block, x.sin(), w / 4), w / 4)  # noqa: E731
        run(lambda x: run(twice, x * 2).cos(), x).sum().backward()
        return x.grad, w.grad

    compare(program, atol=1e-4)


def test_retained_graphs_partial_gradients_and_a_second_backward():
    def program(T, device):
        x, w = operands(T)
        loss = checkpoint_of(T)(block, x, w).sum()
        (first,) = T.autograd.grad(loss, x, retain_graph=True)
        first.tolist()
        loss.backward()
        return first, x.grad, w.grad, raised(loss.backward)

    compare(program)


def test_second_derivatives():
    def program(T, device):
        x, w = operands(T)
        (slope,) = T.autograd.grad(checkpoint_of(T)(block, x, w / 4).sum(), x, create_graph=True)
        slope.tolist()
        return T.autograd.grad(slope.square().sum(), (x, w))

    compare(program, atol=1e-4)


def test_hooks_and_tensors_that_leave_by_a_side_door():
    def program(T, device):
        (x, w), kept, seen = operands(T), [], []

        def function(x):
            h = (x @ w).sigmoid()
            h.register_hook(lambda g: seen.append(g.tolist()) or g * 2)
            h.retain_grad()
            kept.extend([h, h.square().sum()])
            return h.exp()

        (checkpoint_of(T)(function, x).sum() + kept[1]).backward()
        return x.grad, w.grad, kept[0].grad, len(seen)

    compare(program)


def test_custom_functions():
    def program(T, device):
        class Cube(T.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                square = x * x
                ctx.save_for_backward(square, None, w, x)
                return square * x * w.sum()

            @staticmethod
            def backward(ctx, g):
                square, _, w, x = ctx.saved_tensors
                return 3 * square * g * w.sum(), (g * square * x).sum().expand(w.shape)

        x, w = operands(T)
        loss = checkpoint_of(T)(lambda x: Cube.apply((x @ w).sin(), w), x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad, w.grad

    compare(program, atol=1e-4)


@pytest.mark.parametrize("watched", [False, True])
def test_attention_written_out(watched):
    def program(T, device):
        x, seen = noise(T, device, 2, 12, 8, grad=True), []
        mask = T.ones(12, 12, dtype=T.bool).triu(1)

        def attend(x):
            q = x.sin()
            weights = (q @ x.mT / 3).masked_fill(mask, float("-inf")).softmax(-1)
            if watched:
                weights.register_hook(seen.append)
            return weights @ q

        checkpoint_of(T)(attend, x).square().sum().backward()
        return x.grad, seen

    compare(program)


def test_reads_uploads_and_writes_inside():
    def program(T, device):
        x, w = operands(T)

        def function(x):
            h = (x @ w).relu_()
            h = h[h.sum(1) > h.sum(1).mean().item()] * T.tensor([2.0])
            h[:, 1] = h[:, 0] * 3
            return h.cos()

        checkpoint_of(T)(function, x).sum().backward()
        return x.grad, w.grad

    compare(program)


@pytest.mark.parametrize("changed", ["input", "weight", "output"])
def test_writes_before_backward(changed):
    def program(T, device):
        x, w = operands(T)
        h = x * 2
        y = checkpoint_of(T)(lambda h, w: ((h + 1) @ w).sigmoid(), h, w)
        with T.no_grad():
            {"input": h, "weight": w, "output": y}[changed].mul_(2)
        return raised(y.sum().backward), x.grad

    compare(program)


def test_writes_to_saved_tensors_raise_as_without_a_checkpoint():
    x, w = operands(lazygrad)
    results = checkpoint(lambda x: x @ w.T, x), checkpoint(lambda x: x.exp().add_(1), x)
    w.detach().zero_()
    for y in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_the_function_may_write_to_its_argument():
    def program(T, device):
        x, w = operands(T)
        h, run = x @ w, checkpoint if T is lazygrad else plainly
        (run(lambda h: h.mul_(2).relu_() @ w, h).sum() + h.sum()).backward()
        return h, x.grad, w.grad

    compare(program)


def test_random_numbers_are_repeated_and_later_ones_are_undisturbed():
    def program(run):
        lazygrad.manual_seed(0)
        x, generator = operands(lazygrad)[0], lazygrad.Generator().manual_seed(1)
        noisy = lambda x: (lazygrad.dropout(x, 0.5, True) * lazygrad.randn(8, generator=generator)).sin()  # noqa: E731
        run(noisy, x).sum().backward()
        return lists([x.grad, lazygrad.rand(3), lazygrad.rand(3, generator=generator)])

    assert program(checkpoint) == program(plainly)


def test_autocast_is_repeated():
    def program(run):
        x, w = operands(lazygrad)
        with lazygrad.autocast("cpu", dtype=lazygrad.bfloat16):
            y = run(block, x, w)
        y.sum().backward()
        return lists([x.grad, w.grad])

    assert program(checkpoint) == program(plainly)


def test_batch_norm_statistics_are_updated_once():
    def program(T, device):
        norm, x = T.nn.BatchNorm2d(3), noise(T, device, 4, 2, 5, 5, grad=True)
        w = noise(T, device, 3, 2, 3, 3, grad=True, seed=1)
        run = checkpoint if T is lazygrad else plainly
        run(lambda x: norm(T.nn.functional.conv2d(x, w)).relu(), x).square().sum().backward()
        return x.grad, w.grad, norm.weight.grad, dict(norm.state_dict())

    compare(program, atol=1e-4)


@pytest.mark.parametrize("segments", [1, 2, 3])
def test_sequential(segments):
    def program(T, device):
        x, w = operands(T)
        layers = [lambda x: x @ w, T.nn.Tanh(), T.nn.Softplus(), T.sin, lambda x: x @ w]
        module = importlib.import_module(f"{T.__name__}.utils.checkpoint")
        y = module.checkpoint_sequential(layers, segments, x, use_reentrant=False)
        y.sum().backward()
        return y, x.grad, w.grad

    compare(program)


def test_under_no_grad_it_is_a_plain_call():
    x, w = operands(lazygrad)
    with lazygrad.no_grad():
        y = checkpoint(block, x, w, use_reentrant=False)
        assert not y.requires_grad and y.tolist() == block(x, w).tolist()


def test_jit_replays_with_new_masks():
    def losses(wrap, run):
        lazygrad.manual_seed(0)
        (x, w), calls = operands(lazygrad), []
        optimizer = lazygrad.optim.SGD([w], lr=0.01)

        @wrap
        def step(x, scale):
            calls.append(None)
            optimizer.zero_grad()
            loss = run(lambda x: (lazygrad.dropout(x * scale, 0.5, True) @ w).sin(), x).sum()
            loss.backward()
            optimizer.step()
            return loss

        return [step(x.detach(), 1.0 + n).item() for n in range(5)], len(calls)

    (got, traces), (want, _) = losses(lazygrad.jit, checkpoint_of(lazygrad)), losses(lambda f: f, plainly)
    assert got == pytest.approx(want, rel=1e-4) and traces <= 2


def test_changing_sizes_build_no_more_plans():
    def program(T, device):
        w, gradients, built = operands(T)[1], [], []
        for rows in (5, 7, 9, 11):
            x = noise(T, device, rows, 8)
            gradients += T.autograd.grad(checkpoint_of(T)(block, x.sin(), w).sum(), w)
            gradients[-1].tolist()
            built.append(lazygrad.stats().plans_built)
        return gradients, built[-1] - built[1]

    compare(program)


def test_an_error_in_the_function_leaves_nothing_behind():
    x, w = operands(lazygrad)
    with pytest.raises(RuntimeError, match="matmul"):
        checkpoint(lambda x: x @ x, x)
    assert lazygrad.engine.recorder.thread.tape.remat_recorders == []


@pytest.mark.parametrize(
    ("error", "name", "options"),
    [
        (NotImplementedError, "context_fn", {"context_fn": tuple}),
        (NotImplementedError, "debug", {"debug": True}),
        (NotImplementedError, "early_stop", {"early_stop": False}),
        (ValueError, "determinism_check", {"determinism_check": "all"}),
        (ValueError, "alpha", {"alpha": 2, "use_reentrant": True}),
    ],
)
def test_bad_arguments_are_named(error, name, options):
    with pytest.raises(error, match=name):
        checkpoint(lazygrad.add, *operands(lazygrad), **options)


def test_bad_arguments_to_sequential_are_named():
    x, layers = lazygrad.ones(2), lazygrad.nn.Sequential(lazygrad.nn.ReLU())
    with pytest.raises(ValueError, match="into 2 segments"):
        checkpoint_sequential(layers, 2, x)
    with pytest.raises(ValueError, match="alpha"):
        checkpoint_sequential(layers, 1, x, alpha=2)


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_reentrant_checkpoint_has_gradients_only_if_an_argument_requires_one(reentrant):
    def program(T, device):
        x, w = operands(T)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            plain = checkpoint_of(T, reentrant)(lambda x: x @ w.T, x.detach())
            listed = checkpoint_of(T, reentrant)(lambda xs: xs[0] @ w.T, [x])
        return plain, plain.requires_grad, listed.requires_grad, sum("None of" in str(w.message) for w in caught)

    compare(program)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_reentrant_checkpoint_tracks_the_items_of_a_tuple_together_and_nothing_deeper(reentrant):
    def program(T, device):
        (x, w), unused = operands(T), T.ones(1, requires_grad=True)

        def function(x):
            y = x @ w.T
            return y, x * unused, [y, y * 2, x], {"aux": y.sum()}

        y, _, listed, named = checkpoint_of(T, reentrant)(function, x)
        (y.square().sum() + named["aux"]).backward()
        return [z.requires_grad for z in listed[1:]], x.grad, w.grad, unused.grad

    compare(program)


@pytest.mark.filterwarnings("ignore:checkpoint_sequential")
def test_a_module_that_stands_twice_in_a_sequential_runs_once():
    def program(T, device):
        twice, run = T.nn.Tanh(), T.utils.checkpoint.checkpoint_sequential
        layers = [twice, T.nn.Softplus(), twice]
        return [run(given, 2, operands(T)[0], use_reentrant=False) for given in (T.nn.Sequential(*layers), layers)]

    compare(program)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_tensor_that_the_function_stores_outside(device, reentrant):
    def program(T, device):
        w, x, stored = noise(T, device, 3, grad=True), noise(T, device, 3, grad=True, seed=1), {}

        def block(x):
            stored["hidden"] = hidden = x * w
            if hidden.requires_grad:
                hidden.retain_grad()
            stored["total"] = T.zeros((), device=device).add_((w * w).sum())
            stored["output"] = y = hidden.sin()
            stored["penalty"] = (y * y).sum()
            return y

        y = importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint(block, x, use_reentrant=reentrant)
        flags = {name: value.requires_grad for name, value in stored.items()}
        (y.sum() + stored["penalty"] + stored["total"] + stored["output"].sum()).backward()
        return flags, w.grad, x.grad, stored["hidden"].grad if reentrant else None

    compare(program, device)
