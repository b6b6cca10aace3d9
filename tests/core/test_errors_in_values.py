"""Errors in values: raised by the call where the host knows them, and else by what depends on them."""

import gc
import importlib
import io
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_same, compare, computed, raised

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad.core import deferred_checks
from lazygrad.engine.record import checks, known


@pytest.fixture(autouse=True)
def on_device(default_device):
    with torch.device(default_device):
        yield


KNOWN = {
    "list": lambda T: T.tensor([1, 7]),
    "array": lambda T: T.from_numpy(np.array([1, 7])),
    "column": lambda T: T.tensor([[1, 0], [7, 0]])[:, 0].contiguous(),
    "stack": lambda T: T.stack([T.tensor(i % 2) for i in range(70)] + [T.tensor(7)]),
    "cat that promotes": lambda T: T.cat([T.tensor([1], dtype=T.int32)] * 20 + [T.tensor([7])]),
    "cast": lambda T: T.tensor([1, 7], dtype=T.int32).long(),
    "range": lambda T: T.arange(3) + 1,
    "lookup": lambda T: T.tensor([7, 1])[T.tensor([0])],
}


@pytest.mark.parametrize("make", KNOWN.values(), ids=KNOWN)
def test_an_index_that_the_host_knows_raises_at_the_call(make, device):
    def program(T, _):
        index, table, F = make(T), T.ones(3, 3), T.nn.functional
        calls = [lambda: table[index], lambda: F.embedding(index, table), lambda: F.one_hot(index, 3)]
        return [raised(call) for call in [*calls, lambda: F.cross_entropy(T.ones(len(index), 3), index)]]

    compare(program, device)


def test_good_indices_that_the_host_knows_cost_no_kernel():
    table, data = torch.realize(torch.ones(3, 3), torch.tensor([[1, 900], [2, -100], [0, 1]]))
    before = torch.stats().kernels_launched
    results = table[data[:, 0]], F.cross_entropy(table[:2], data[1:, 1])
    assert torch.stats().kernels_launched == before
    assert not checks.undecided and [x._value().checks for x in results] == [None, None]


def test_the_host_evaluates_a_repeated_index_once(monkeypatch):
    table, index, calls, evaluate = torch.ones(9), torch.tensor([1, 2]), [], known.evaluate
    monkeypatch.setattr(known, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    for _ in range(3):
        table[index * 4]
    assert len(calls) == 1
    assert raised(lambda: table[index * 5]) == raised(lambda: table[torch.tensor([1, 3]) * 4]) == "IndexError"


def test_arguments_that_the_host_knows_raise_at_the_call(device):
    def program(T, _):
        calls = [
            lambda: T.distributions.Normal(0.0, -1.0),
            lambda: T.distributions.Categorical(T.tensor([-1.0, 3.0])),
            lambda: T.distributions.Exponential(1.0).log_prob(T.tensor(-1.0)),
            lambda: T.bernoulli(T.tensor([1.5])),
            lambda: T.tensor([7, 7]) // T.tensor([0, 2]),
            lambda: T.tensor([7, 7]) % T.tensor([0, 2]),
            lambda: T.fmod(T.tensor([7]), T.tensor(0)),
            lambda: 7 // T.tensor([0]),
            lambda: T.tensor([7]).div_(T.tensor([0]), rounding_mode="trunc"),
        ]
        for function in T.linalg.cholesky, T.linalg.inv:
            with pytest.raises(T.linalg.LinAlgError):
                function(T.ones(2, 2) @ T.ones(2, 2) / 2)
        return [raised(call) for call in calls]

    compare(program, device)


def test_only_results_that_depend_on_an_error_raise_and_they_always_do():
    table = torch.arange(3.0) * 10
    bad, good = table[computed(torch, [7])], table[computed(torch, [1])]
    later = bad + good
    assert (good.item(), table.sum().item()) == (10, 30)
    reads = [later.item, later.tolist, later.numpy, lambda: repr(later), lambda: torch.save(later, io.BytesIO())]
    for read in [*reads, bad.item, (later * 2).realize().item]:
        with pytest.raises(IndexError, match=r"out of bounds.*test_errors_in_values.py:\d+"):
            read()
    deferred_checks.raise_unseen()


def test_an_error_is_raised_in_whichever_thread_reads():
    with ThreadPoolExecutor(1) as pool:
        rows = pool.submit(F.embedding, computed(torch, [1, 7]), torch.ones(3, 2)).result()
        assert isinstance(pool.submit(rows.tolist).exception(), IndexError)
    with pytest.raises(IndexError):
        rows.tolist()


def test_a_distribution_passes_its_checks_to_its_results():
    normal = torch.distributions.Normal(torch.zeros(1), computed(torch, [-1]).float())
    for result in normal.sample(), normal.log_prob(torch.ones(1)), normal.entropy(), normal.mean:
        with pytest.raises(ValueError, match="scale"):
            result.tolist()


WRITES = {
    "setitem": lambda T, x, i: x.__setitem__(i, 5.0),
    "accumulate": lambda T, x, i: x.index_put_((i,), T.ones(2), accumulate=True),
    "index_copy": lambda T, x, i: x.index_copy_(0, i, T.ones(2)),
    "scatter": lambda T, x, i: x.scatter_(0, i, 5.0),
    "index_fill": lambda T, x, i: x.index_fill_(0, i, 5.0),
    "source": lambda T, x, i: x[1:].add_(T.ones(3)[i]),
    "row": lambda T, x, i: x.__setitem__(1, T.arange(3)[i].sum()),
    "good index, bad source": lambda T, x, i: x.index_copy_(0, T.tensor([0, 2]), T.ones(3)[i]),
}


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_refused_write_raises_once_and_does_not_land(write, jitted):
    import torch as pytorch

    call = (torch.jit if jitted else lambda f: f)(lambda x, i: write(torch, x, i))
    for index in [0, 1], [0, 1], [7, 0], [0, 1]:
        x, want = torch.arange(3.0).realize(), pytorch.arange(3.0)
        call(x, computed(torch, index))
        if raised(lambda: write(pytorch, want, pytorch.tensor(index))):  # noqa: B023
            with pytest.raises(IndexError):
                x.tolist()
        assert_same(x, want)


def _by_hand(T, parameters):
    def step():
        with T.no_grad():
            for p in parameters:
                p -= 0.1 * p.grad

    return step


def _through_data(T, parameters):
    def step():
        for p in parameters:
            p.data.add_(p.grad, alpha=-0.1)

    return step


def _rebinding(T, parameters):
    def step():
        for p in parameters:
            p.data = p.data - 0.1 * p.grad

    return step


def _own_optimizer(T, parameters):
    class Momentum(T.optim.Optimizer):
        @T.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.sub_(self.state[p].setdefault("speed", T.zeros_like(p)).mul_(0.5).add_(p.grad), alpha=0.1)

    return Momentum(parameters, {}).step


STEPS = [lambda T, parameters: T.optim.Adam(parameters, 0.1).step, _by_hand, _through_data, _rebinding, _own_optimizer]


@pytest.mark.parametrize("index", [computed, lambda T, values: T.tensor(values)], ids=["computed", "known"])
@pytest.mark.parametrize(("stepper", "jitted"), [*((x, False) for x in STEPS), *((x, True) for x in STEPS[::4])])
def test_a_bad_batch_is_skipped_and_takes_no_good_step_with_it(stepper, jitted, index, device):
    def program(T, _):
        table = T.nn.Embedding.from_pretrained(T.arange(6.0).view(3, 2).sin(), freeze=False)
        model = T.nn.Sequential(table, T.nn.BatchNorm1d(2, affine=False))
        unrelated = T.ones(1, requires_grad=True)
        update = stepper(T, [table.weight, unrelated])

        def step(ids):
            table.weight.grad = unrelated.grad = None
            loss = model(ids)[0].sum() + unrelated.sum()
            loss.backward()
            update()
            return loss.detach()

        step = T.jit(step) if jitted and T is torch else step
        for number, first in enumerate([0, 1, 0, 9, 1, 0, 1]):
            try:
                loss = step(index(T, [first, 2, 1 - number % 2]))
            except IndexError:
                assert first == 9
        return loss, table.weight, unrelated, model[1].running_mean

    compare(program, device, rtol=1e-3, atol=1e-3)
    raised(deferred_checks.raise_unseen)


@pytest.mark.parametrize("reads_at_once", [True, False])
@pytest.mark.parametrize("bad", [1, 3])
def test_a_bad_batch_that_skips_zero_grad_leaves_no_gradient(bad, reads_at_once, device):
    """Batch 3 is all that the next pass finds in `grad`. Batch 1 is added to a good one."""

    def program(T, _):
        w, rare = T.arange(3.0, requires_grad=True), T.ones(1, requires_grad=True)
        optimizer, errors, losses = T.optim.SGD([w, rare], 0.1, momentum=0.5), 0, []
        for number in range(9):
            try:
                loss = w[computed(T, [9 if number == bad else number % 3])].exp().sum()
                losses.append(loss * rare.sum() if number == bad else loss)
                losses[-1].backward()
            except IndexError:
                errors += 1
            while losses and (reads_at_once or number % 3 == 2):
                errors += bool(raised(losses.pop().item))
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return errors, w, rare

    compare(program, device)


def _batches(T, w, bad=2):
    """Six losses, one of which has a bad index. Each is computed when it is called for."""
    return [lambda i=9 if n == bad else n % 3: w[computed(T, [i])].exp().sum() for n in range(6)]


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("read_after", ["unscale_", "step", "update", "the loop"])
def test_a_scaler_goes_on_after_a_bad_batch(read_after, bad, device):
    def program(T, _):
        w = T.arange(3.0, requires_grad=True)
        optimizer, scaler = T.optim.Adam([w], 0.1), T.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        stages = {"unscale_": lambda: scaler.unscale_(optimizer), "step": lambda: scaler.step(optimizer)}
        unread = []

        def step(forward):
            optimizer.zero_grad()
            scaler.scale(loss := forward()).backward()
            for name, stage in (stages | {"update": scaler.update}).items():
                stage()
                if name == read_after:
                    loss.item()
            unread.append(loss)

        outcomes = [raised(lambda x=x: step(x)) for x in _batches(T, w, bad)] + [raised(x.item) for x in unread]
        return list(filter(None, outcomes)), w, scaler.get_scale()

    compare(program, device)


def _with_reading_hook(T, w, other):
    def read(leaf):
        leaf.grad.tolist()

    w.register_post_accumulate_grad_hook(read)
    return lambda forward: forward() * other.sum()


def _with_constant_hook(T, w, other):
    for x in (w, other):
        x.register_hook(T.ones_like)
    return lambda forward: forward() * other.sum()


def _with_constant_function(T, w, other):
    class Constant(T.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: T.ones_like(g))

    return lambda forward: Constant.apply(forward().detach() * other).sum()


def _with_inner_pass(T, w, other):
    checkpoint = importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint
    return lambda forward: forward() * checkpoint(lambda x: x @ other, T.ones(1).requires_grad_(), use_reentrant=True)


@pytest.mark.parametrize("setup", [_with_reading_hook, _with_constant_hook, _with_constant_function, _with_inner_pass])
def test_the_program_s_own_code_in_a_failed_pass_leaves_no_gradient(setup, device):
    def program(T, _):
        w, other = T.arange(3.0, requires_grad=True), T.ones(1, requires_grad=True)
        optimizer, loss_of = T.optim.SGD([w, other], 0.01), setup(T, w, other)

        def step(forward):
            (loss := loss_of(forward)).backward()
            optimizer.step()
            loss.item()
            optimizer.zero_grad()

        return [raised(lambda x=x: step(x)) for x in _batches(T, w)], w, other

    compare(program, device)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_does_not_count_a_bad_batch(momentum, device):
    def program(T, _):
        norm, table = T.nn.BatchNorm1d(2, momentum=momentum), T.arange(6.0).view(3, 2)
        outcomes = [raised(lambda i=i: norm(table[computed(T, [i, 2])]).tolist()) for i in (9, 0, 9, 1)]
        return outcomes, *norm.buffers()

    compare(program, device)


def test_a_tensor_that_is_overwritten_is_not_blamed_for_an_earlier_refusal():
    table, batch, total = torch.arange(3.0), torch.zeros(1), torch.zeros(1)
    for index in (9, 2):
        batch.copy_(table[computed(torch, [index])])
        total += table[computed(torch, [index])]
    assert batch.tolist() == [2]
    assert raised(total.tolist) == "IndexError" and total.tolist() == [2]
    raised(deferred_checks.raise_unseen)


def test_a_closure_goes_on_after_a_bad_batch(device):
    def program(T, _):
        w = T.arange(3.0, requires_grad=True)
        optimizer = T.optim.LBFGS([w], 0.1, max_iter=1)

        def closure(index):
            optimizer.zero_grad()
            (loss := w[computed(T, [index])].exp().sum()).backward()
            return loss

        return [raised(lambda i=i: optimizer.step(lambda: closure(i))) for i in (0, 9, 1)], w

    compare(program, device)


def test_training_does_not_stand_still_behind_an_error():
    """A velocity that is computed anew from a bad gradient is bad for ever, so its updates must raise in the end."""
    w, speed = torch.ones(3, requires_grad=True), torch.zeros(3)
    with pytest.raises(IndexError):
        for step in range(200):
            speed = speed / 2 + torch.autograd.grad(w[computed(torch, [1 if step else 9])].sum(), w)[0]
            with torch.no_grad():
                w -= speed
            w.realize()
    assert w.tolist() == [1, 1, 1]


def test_a_buffer_is_not_replaced_by_a_failed_result():
    module = torch.nn.Module()
    module.register_buffer("total", torch.zeros(1))
    with pytest.raises(IndexError):
        module.total = module.total + torch.ones(3)[computed(torch, [7])]
    assert module.total.item() == 0


def test_a_buffer_that_was_put_into_the_table_keeps_its_values():
    module = torch.nn.Module()
    module._buffers["total"] = torch.zeros(1)
    module.total.add_(torch.ones(3)[computed(torch, [7])])
    assert module.total.item() == 0
    with pytest.raises(IndexError):
        deferred_checks.raise_unseen()


def test_checks_do_not_pile_up_in_a_loop_that_reads_nothing():
    table, total = torch.ones(3), torch.zeros(1)
    for _ in range(300):
        total = (total + table[computed(torch, [1])]).realize()
    gc.collect()
    assert (
        len(checks.undecided) <= 3 * deferred_checks.SWEEP and len(total._value().checks) <= 3 * deferred_checks.SWEEP
    )
    assert total.item() == 300


def test_the_checks_of_dropped_results_do_not_pile_up():
    table, plans = torch.ones(3), []
    for _ in range(300):
        table[computed(torch, [1])]
        assert table.sum().item() == 3
        plans.append(torch.stats().plans_built)
    assert len(checks.undecided) <= 5 * deferred_checks.SWEEP and plans[150] == plans[-1]


def test_a_growing_index_is_not_followed_to_its_start_at_each_check(monkeypatch):
    table, tokens, steps, moved = torch.ones(3), torch.zeros(200, dtype=torch.int64), [], known._moved
    monkeypatch.setattr(known, "_moved", lambda *given: steps.append(given) or moved(*given))
    for place in range(200):
        tokens[place] = torch.tensor(place % 3)
        table[tokens]
    assert len(steps) < 1000 and not checks.undecided


@pytest.mark.parametrize("is_read", [False, True])
def test_an_error_that_nothing_has_read_is_raised_at_exit(is_read, device, tmp_path):
    program = f"""
import lazygrad as torch
log = open("log", "w")
log.write("kept")
torch.set_default_device("{device}")
bad = torch.ones(3)[(torch.ones(1, 9) @ torch.ones(9)).long()]
worse = torch.ones(1)[bad.long() + 5]
try:
    {is_read} and bad.item()
except IndexError:
    pass
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("<string>:6")) == ((0, 0) if is_read else (1, 1)), done.stderr
    assert (tmp_path / "log").read_text() == "kept"


def test_a_forked_child_fails_for_an_error_that_it_has_not_read(capfd):
    def work():
        torch.ones(3, device="cpu")[computed(torch, [7], "cpu")]

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 1 and "out of bounds" in capfd.readouterr().err


@pytest.mark.parametrize("jitted", [False, True])
def test_a_shuffled_data_set_on_the_device_leaves_no_check_open(jitted):
    inputs, labels, w = torch.randn(40, 3), torch.tensor(np.arange(40) % 3), torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(x * w, y).backward()
        optimizer.step()

    step, order = torch.jit(step) if jitted else step, torch.randperm(40)
    for number, batch in enumerate(order.split(8)):
        before = set(checks.undecided)
        step(inputs[batch], labels[batch])
        assert number < 2 or set(checks.undecided) <= before
    with pytest.raises(IndexError):
        step(inputs[:8], torch.tensor([0] * 7 + [3]))
        w.grad.tolist()
