"""A step that repeats updates its tensors in place, with the same plan, and nothing that a program holds changes."""

import threading

import pytest
from oracle import assert_same, noise, raised

import lazygrad
from lazygrad.core import deferred_checks
from lazygrad.engine import recorder
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.optim import fused
from lazygrad.runtime.memory import OutOfMemoryError

torch = pytest.importorskip("torch")


@pytest.fixture
def in_place(monkeypatch):
    """For each step, whether it ran in place."""
    seen, update = [], fused.update_in_place
    monkeypatch.setattr(fused, "update_in_place", lambda calls: seen.append(update(calls)) or seen[-1])
    return seen


class Model:
    def __init__(self, T, device="cpu"):
        self.T, self.device = T, device
        self.w, self.b = (noise(T, device, *shape, grad=True, seed=1) for shape in ((4, 3), (3,)))
        self.optimizer = T.optim.AdamW([{"params": [self.w]}, {"params": [self.b], "weight_decay": 0}], 0.1)

    def loss(self, rows=5, labels=None):
        y = noise(self.T, self.device, rows, 4, seed=rows) @ self.w + self.b
        return y.tanh().square().sum() if labels is None else self.T.nn.functional.cross_entropy(y, labels)

    def step(self, **batch):
        self.optimizer.zero_grad()
        (loss := self.loss(**batch)).backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        return [self.w, self.b, *(x for entry in self.optimizer.state.values() for x in entry.values())]


def test_it_gives_the_bits_and_versions_of_ordinary_steps(device, in_place, monkeypatch):
    def run(model):
        losses = [model.step().item() for _ in range(6)]
        return losses, [(x.tolist(), x._version) for x in model.state()]

    ours, built = run(Model(lazygrad, device)), lazygrad.stats().plans_built
    assert in_place[3:] == [True] * 3
    monkeypatch.setattr(fused, "can_update_in_place", lambda: False)
    assert run(Model(lazygrad, device)) == ours and lazygrad.stats().plans_built == built


def test_one_policy_serves_all_sizes_and_rates(in_place):
    def program(T):
        model = Model(T)
        scheduler = T.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.9)
        return [(model.step(rows=rows).item(), scheduler.step()) for rows in range(2, 10)], model.state()

    assert_same(program(lazygrad), program(torch))
    assert all(in_place[3:])


def keeps_a_copy(model):
    return model.w.detach().clone()


def keeps_a_copy_of_state(model):
    return model.optimizer.state[model.w]["exp_avg"].clone()


def keeps_a_view(model):
    return model.w.detach()[1]


def keeps_a_pending_result(model):
    return model.w.detach() @ model.b.detach()


def keeps_a_reshaped_copy(model):
    copy = model.w.detach().reshape(-1).clone()
    copy.tolist()
    return copy


def shares_with_numpy(model):
    return model.b.detach().numpy()


def clamps_a_weight(model):
    model.w.data.clamp_(-0.5, 0.5)


def replaces_state(model):
    model.optimizer.state[model.b]["exp_avg"] = model.b.detach() * 0


def evaluates_under_autocast(model):
    with model.T.no_grad(), model.T.autocast("cpu", model.T.bfloat16):
        return [(model.T.eye(4, device="cpu") @ model.w).float().tolist() == model.w.bfloat16().tolist() for _ in "abc"]


def checks_a_weight_on_the_host(model):
    scale = model.b.detach()[:1] - 0.25 * model.optimizer.state[model.b]["step"] + 1
    return raised(lambda: model.T.distributions.Normal(scale, scale).scale.tolist()), scale.item() > 0


def steps_before_a_backward_pass(model):
    old = (model.w * model.w).sum()
    model.step()
    return raised(old.backward)


TWISTS = [keeps_a_copy, keeps_a_copy_of_state, keeps_a_view, keeps_a_pending_result, keeps_a_reshaped_copy]
TWISTS += [shares_with_numpy, clamps_a_weight, replaces_state, evaluates_under_autocast, checks_a_weight_on_the_host]
TWISTS += [steps_before_a_backward_pass]


@pytest.mark.parametrize("twist", TWISTS)
def test_a_step_that_differs_from_the_seen_ones(twist, in_place):
    def program(T):
        model, seen = Model(T), []
        for step in range(11):
            seen += [twist(model)] if 4 <= step < 9 else []
            model.step().item()
        return [x.tolist() if hasattr(x, "tolist") else x for x in seen], model.state()

    assert_same(program(lazygrad), program(torch))
    assert in_place[3]


def test_a_failed_check_skips_the_step(in_place):
    model = Model(lazygrad)
    for label in (1, 1, 1, 1, 7, 1):
        before = [x.tolist() for x in model.state()]
        model.step(labels=(lazygrad.ones(5, device="cpu").exp().log() * label + 0.5).long())
        assert ([x.tolist() for x in model.state()] == before) == (label == 7)
        assert raised(deferred_checks.raise_unseen) == ("IndexError" if label == 7 else None)
    assert in_place[4]


def test_a_step_that_runs_out_of_memory_changes_nothing(in_place, monkeypatch):
    def no_room(*arguments):
        raise OutOfMemoryError

    model = Model(lazygrad)
    for _ in range(4):
        model.step()
    before, steps = [x.tolist() for x in model.state()], len(in_place)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(BoundPlan, "run", no_room)
        model.step()
    assert len(in_place) == steps and [x.tolist() for x in model.state()] == before


def test_another_thread_reads_whole_steps_and_keeps_its_copies():
    w, seen = lazygrad.zeros(1000, device="cpu", requires_grad=True), []
    optimizer = lazygrad.optim.SGD([w], 1.0)

    def read():
        for _ in range(100):
            copy = w.detach().clone()
            seen.append({*copy.tolist(), *(copy + 0).tolist(), *copy.tolist()})

    (reader := threading.Thread(target=read)).start()
    for _ in range(300):
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
    reader.join()
    assert [len(x) for x in seen] == [1] * 100 and set(w.tolist()) == {-300}


def test_a_step_that_never_runs_in_place_is_seldom_looked_up(monkeypatch):
    model, policies, lookups = Model(lazygrad), recorder.executor.flushes.updates, []
    find = policies.find
    monkeypatch.setattr(policies, "find", lambda *key: lookups.append(key) or find(*key))
    for _ in range(40):
        copy = keeps_a_copy(model)
        model.step()
        del copy
    assert 0 < len(lookups) < 10


def test_state_that_two_parameters_share_is_refused():
    """PyTorch would update it twice in a step, each time from the last result."""
    a, b = (lazygrad.ones(2, requires_grad=True) for _ in range(2))
    optimizer = lazygrad.optim.Adam([a, b])
    (a * b).sum().backward()
    optimizer.step()
    optimizer.state[a]["exp_avg"] = optimizer.state[b]["exp_avg"]
    with pytest.raises(NotImplementedError, match="two places"):
        optimizer.step()
