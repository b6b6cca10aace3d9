"""Checkpoints free the memory that they promise to, and recompute only what gradients need."""

import functools
import gc

import pytest
from oracle import noise

import lazygrad as torch
from lazygrad.engine import recorder
from lazygrad.runtime.counters import counters
from lazygrad.utils.checkpoint import checkpoint, checkpoint_sequential

ROWS, NARROW, WIDE, DEPTH = 256, 8, 128, 6
INPUT, ACTIVATION = ROWS * NARROW * 4, ROWS * WIDE * 4  # bytes


@pytest.fixture(autouse=True)
def without_collection():
    """Freeing the garbage of other tests would change the counts. Nor may a checkpoint rely on the collector."""
    gc.disable()
    yield
    gc.enable()


def plainly(function, *args):
    return function(*args)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(x, square)
        return square

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def feed_forward(x, up, down):
    return (x @ up).tanh() @ down


def custom(x, up, down):
    return Square.apply((x @ up).tanh()) @ down


def reading(x, up, down):
    hidden = (x @ up).tanh()
    return hidden @ down if hidden.max().item() > 0 else x


def attention(x, up, down):
    heads = (x @ up).view(ROWS, -1, 16).transpose(0, 1)
    return ((heads @ heads.mT).softmax(-1) @ heads).transpose(0, 1).reshape(ROWS, WIDE) @ down


class Model:
    def __init__(self, block=feed_forward, run=checkpoint):
        self.block, self.run = block, run
        shapes = [(NARROW, WIDE), (WIDE, NARROW)] * DEPTH
        self.weights = [(noise(torch, "cpu", *s, seed=n) / 8).requires_grad_() for n, s in enumerate(shapes)]
        self.x = noise(torch, "cpu", ROWS, NARROW)
        self.optimizer = torch.optim.SGD(self.weights, lr=1e-3)
        torch.realize(self.x, *self.weights)

    def loss(self):
        x = self.x
        for up, down in zip(self.weights[::2], self.weights[1::2], strict=True):
            x = self.run(self.block, x, up, down)
        return x.square().mean()

    def step(self, reads=False):
        self.optimizer.zero_grad()
        loss = self.loss()
        if reads:
            loss.item()
        loss.backward()
        self.optimizer.step()
        return loss


def extra_peak(action):
    gc.collect()
    before = counters.peak_bytes = counters.bytes_in_use
    action()
    return counters.peak_bytes - before


def kept_by(action):
    gc.collect()
    before, result = counters.bytes_in_use, action()
    return counters.bytes_in_use - before, result


@pytest.mark.parametrize("way", ["one plan", "read first", "jit"])
def test_a_step_holds_the_activations_of_one_block(way):
    def peak(model):
        step = torch.jit(model.step) if way == "jit" else lambda: model.step(way == "read first")
        return extra_peak(step)

    plain, checkpointed = Model(run=plainly), Model()
    assert peak(plain) > DEPTH * ACTIVATION and peak(checkpointed) < 3.5 * ACTIVATION
    for got, want in zip(checkpointed.weights, plain.weights, strict=True):
        assert torch.equal(got.grad, want.grad)


@pytest.mark.parametrize("block", [feed_forward, custom, reading, attention])
def test_reading_the_loss_stores_only_the_inputs_of_blocks(block):
    model = Model(block)
    kept, _ = kept_by(lambda: model.loss().realize())
    assert kept < (DEPTH + 1) * INPUT


def test_a_loss_that_is_stored_outside_keeps_no_activations():
    def block(x, up, down):
        penalties.append((x @ up).sin().square().mean())
        return feed_forward(x, up, down)

    model, penalties = Model(block, functools.partial(checkpoint, use_reentrant=False)), []
    kept, _ = kept_by(lambda: (model.loss() + sum(penalties)).realize())
    assert kept < (DEPTH + 1) * INPUT


def test_an_outer_checkpoint_drops_the_inputs_of_inner_ones():
    model = Model()
    kept, loss = kept_by(
        lambda: checkpoint(lambda: checkpoint(model.loss, use_reentrant=False), use_reentrant=False).realize()
    )
    assert kept < INPUT
    assert extra_peak(lambda: (loss.backward(), model.optimizer.step())) < 3.5 * ACTIVATION


def test_a_retained_graph_keeps_nothing_that_was_recomputed():
    model = Model()
    loss = model.loss().realize()
    kept, _ = kept_by(lambda: torch.autograd.grad(loss, model.weights[0], retain_graph=True)[0].realize())
    assert kept < INPUT


def test_flushes_during_the_backward_pass_keep_one_block():
    model = Model()
    loss, most = model.loss().realize(), []
    gc.collect()
    node, before = loss.grad_fn, counters.bytes_in_use
    while node is not None:
        node.hooks = {0: {0: lambda g: recorder.flush_held() or most.append(counters.bytes_in_use - before)}}
        node = node.edges[0][0] if type(node.edges[0]) is tuple else None
    loss.backward()
    assert ACTIVATION < max(most) < 4 * ACTIVATION


def test_the_loss_of_a_checkpoint_runs_with_the_step_and_holds_nothing():
    model = Model(run=plainly)
    model.loss = lambda whole=model.loss: checkpoint(whole, use_reentrant=False)
    model.step()
    kept, loss = kept_by(model.step)
    assert kept < INPUT and not torch.kernels(loss)


def test_the_last_product_of_a_block_is_not_recomputed():
    def products(model):
        loss = model.loss()
        kernels = torch.kernels(loss, *torch.autograd.grad(loss, model.weights), backend="cuda")
        return sum(kernel.name.startswith("gemm") for kernel in kernels)

    assert products(Model()) == products(Model(run=plainly)) + DEPTH


def test_sequential_keeps_the_last_segment_and_the_inputs_of_the_others():
    model = Model()
    layers = [lambda x: feed_forward(x, *model.weights[:2])] * 7
    kept, _ = kept_by(lambda: checkpoint_sequential(layers, 3, model.x, False).sum().realize())
    assert kept // ACTIVATION == 3
