"""A backward pass that is recorded as one macro call gives what PyTorch does, with the plans of the plain calls."""

import pytest
from oracle import assert_same, noise, raised

import lazygrad
from lazygrad.core import deferred_checks
from lazygrad.core.gradients import backward, whole_pass
from lazygrad.engine import recorder
from lazygrad.engine.record.macro import is_macro

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def macros(monkeypatch):
    """A function that gives the macros made so far. Histories of any length get one."""
    passes = whole_pass.WholePasses(backward._accumulate)
    monkeypatch.setattr(backward, "whole_passes", passes)
    monkeypatch.setattr(whole_pass, "MIN_NODES", 1)
    return lambda: [route.macro for route in passes._routes.values() if route.macro]


class Model:
    """It has a shared weight, a residual sum, a call with several results, and a gradient that reaches two leaves."""

    def __init__(self, T):
        self.T = T
        self.weights = [(noise(T, "cpu", *shape, seed=n) / 3).requires_grad_() for n, shape in enumerate(SHAPES)]
        self.optimizer = T.optim.SGD(self.weights, 0.1)

    def loss(self, rows=3, labels=None):
        T, (w, v, a, b) = self.T, self.weights
        x = noise(T, "cpu", rows, 4, seed=rows)
        self.hidden = x = x + (x @ w).tanh() * 2 + (a + b)
        x = (x @ w).relu() @ v
        return x.max(1).values.sum() if labels is None else T.nn.functional.cross_entropy(x, labels)

    def update(self):
        self.T.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, rows=3):
        (loss := self.loss(rows)).backward()
        self.hidden = None
        self.update()
        return loss.item()


SHAPES = [(4, 4), (4, 5), (4,), (4,)]


def test_a_seen_pass_is_one_call_and_is_not_expanded(macros):
    model = Model(lazygrad)
    for _ in range(3):
        model.step()
    (macro,), built = macros(), lazygrad.stats().plans_built
    expansions, loss, before = macro.expansions, model.loss(), len(recorder.thread.tape.recent)
    loss.backward()
    assert len(recorder.thread.tape.recent) - before == 4  # the seed, and the distinct gradients
    model.hidden = None
    model.update()
    model.step()
    assert (macro.expansions, macro.uses, lazygrad.stats().plans_built) == (expansions, 5, built)


def test_it_shares_its_plan_with_the_plain_calls(monkeypatch):
    ours, plain = Model(lazygrad), Model(lazygrad)
    losses, built = [ours.step() for _ in range(4)], lazygrad.stats().plans_built
    monkeypatch.setattr(whole_pass, "MIN_NODES", 1000)
    assert [plain.step() for _ in range(4)] == losses and lazygrad.stats().plans_built == built


def test_one_macro_serves_all_sizes(macros):
    ours, theirs = ([model.step(rows) for rows in range(2, 12)] for model in (Model(lazygrad), Model(torch)))
    assert ours == pytest.approx(theirs, rel=1e-4)
    (macro,) = macros()
    assert macro.uses == 10 and macro.expansions <= 2


def reads_the_loss_first(model, loss):
    loss.backward()
    return loss.item()


def reads_one_gradient(model, loss):
    loss.backward()
    return model.weights[1].grad.tolist()


def keeps_a_gradient(model, loss):
    loss.backward()
    return model.weights[0].grad.clone()


def drops_a_gradient(model, loss):
    loss.backward()
    model.weights[0].grad = None


def retains_the_graph(model, loss):
    loss.backward(retain_graph=True)
    loss.backward()
    return raised(loss.backward)


def accumulates(model, loss):
    loss.backward()
    model.loss(5).backward()


def hooks_a_node(model, loss):
    model.hidden.register_hook(lambda g: g * 3)
    loss.backward()


def retains_a_gradient(model, loss):
    model.hidden.retain_grad()
    loss.backward()
    return model.hidden.grad


def hooks_a_leaf(model, loss):
    handle = model.weights[2].register_hook(lambda g: g * 3)
    loss.backward()
    handle.remove()


def freezes_a_leaf(model, loss):
    model.weights[1].requires_grad_(False)
    loss.backward()
    model.weights[1].requires_grad_(True)


def writes_to_a_saved_tensor(model, loss):
    with model.T.no_grad():
        model.weights[1].mul_(0.5)
    error = raised(loss.backward)
    model.optimizer.zero_grad()
    model.loss().backward()
    return error


def starts_inside(model, loss):
    model.hidden.backward(model.hidden.detach() * 2)


TWISTS = [reads_the_loss_first, reads_one_gradient, keeps_a_gradient, drops_a_gradient, retains_the_graph, accumulates]
TWISTS += [hooks_a_node, retains_a_gradient, hooks_a_leaf, freezes_a_leaf, writes_to_a_saved_tensor, starts_inside]


@pytest.mark.parametrize("twist", TWISTS)
def test_a_step_that_differs_from_the_seen_ones(twist):
    def program(T):
        model, seen = Model(T), []
        for is_twisted in (False, False, True, True, True, False):
            if is_twisted:
                seen.append(twist(model, model.loss()))
                model.update()
            else:
                model.step()
        return seen, model.weights

    assert_same(program(lazygrad), program(torch))


def test_a_gradient_that_stays_pending_ends_the_use_of_the_macro(macros):
    w, x = noise(lazygrad, "cpu", 4, 4).requires_grad_(), noise(lazygrad, "cpu", 3, 4)
    optimizer = lazygrad.optim.SGD([w], 0.1)
    for _ in range(12):
        optimizer.zero_grad()
        (x @ w.T).sum().backward()  # the gradient is a view of a value inside
        was_macro = is_macro(w.grad._value().inputs[0])
        optimizer.step()
        assert w.grad[2].tolist() == pytest.approx(x.sum(0).tolist())
    assert not was_macro and not macros()[0].pays


def test_a_failed_check_skips_the_update(macros):
    model = Model(lazygrad)
    for label in (1, 1, 1, 7, 1):
        before = model.weights[0].tolist()
        labels = (lazygrad.ones(3, device="cpu").exp().log() * label + 0.5).long()  # which only the device knows
        model.loss(labels=labels).backward()
        model.update()
        assert (model.weights[0].tolist() == before) == (label == 7)
        assert raised(deferred_checks.raise_unseen) == ("IndexError" if label == 7 else None)
    assert macros()[0].uses == 5


def test_the_same_branches_in_another_order():
    w = lazygrad.ones(3, device="cpu", requires_grad=True)
    for step in range(8):
        sums = {k: (w * k).sum() for k in ([0.5, 3.0] if step % 2 else [3.0, 0.5])}
        (loss := sums[0.5] * 2 + sums[3.0] * 10).item()
        loss.backward()
        assert w.grad.tolist() == [31] * 3
        w.grad = None
