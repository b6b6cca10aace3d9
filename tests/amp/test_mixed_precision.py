"""Autocast chooses PyTorch's dtypes, and the scaler skips its steps."""

import copy

import pytest
from jitted import jitted
from oracle import compare, noise, raised
from weights import seeded

import lazygrad
from lazygrad.engine import recorder


def test_autocast_nests_and_decorates():
    def program(T, device):
        layer, x = T.nn.Linear(3, 3).requires_grad_(False), T.ones(2, 3)
        with T.autocast("cpu"):
            seen = [layer(x).dtype, T.nn.functional.mse_loss(layer(x), x).dtype, T.is_autocast_enabled("cpu")]
            with T.autocast("cpu", enabled=False):
                seen.append(layer(x).dtype)
            seen += [T.autocast("cpu", T.float16)(layer)(x).dtype, layer(x).dtype]
        return seen, layer(x).dtype, raised(lambda: T.autocast("abacus"))

    compare(program)


LAYERS = {"linear": lambda T: T.nn.Linear(4, 3), "conv": lambda T: T.nn.Conv1d(2, 3, 1)}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_and_the_casts_of_its_parameters_are_one_call(kind):
    layer, x = LAYERS[kind](lazygrad).cpu(), lazygrad.ones(2, 4, dtype=lazygrad.bfloat16, device="cpu")
    before = len(recorder.thread.tape.recent)
    with lazygrad.autocast("cpu"):
        y = layer(x)
    assert len(recorder.thread.tape.recent) == before + 1 and y.dtype is lazygrad.bfloat16


@pytest.mark.parametrize("kind", LAYERS)
def test_a_gradient_reads_the_cast_of_a_weight_that_has_since_been_written(kind):
    def program(T, device):
        layer, x = LAYERS[kind](T).to(device), T.ones(2, 4, device=device, requires_grad=True)
        T.nn.init.constant_(layer.weight, 0.5)
        with T.autocast("cpu"):
            y = layer(x)
        with T.no_grad():
            layer.weight.mul_(3)
        y.float().sum().backward()
        return x.grad, layer.weight.grad, layer.bias.grad

    compare(program)


def scaled_steps(T, device, make_optimizer):
    layer, x = seeded(T, T.nn.Linear(4, 3), device), noise(T, device, 6, 4)
    optimizer = make_optimizer(layer.parameters())
    scaler, history = T.amp.GradScaler(device, 2.0**19, backoff_factor=0.125, growth_interval=3), []
    for _ in range(8):
        optimizer.zero_grad()
        with T.autocast(device, T.float16):
            loss = layer(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        T.nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), layer.weight.detach().clone()))
    return history, scaler, optimizer.state_dict()["state"]


def test_an_overflow_is_skipped_and_the_scale_falls(device):
    def program(T, device):
        history, scaler, state = scaled_steps(T, device, lambda params: T.optim.Adam(params, 0.05))
        assert history[0][0] == 2.0**16 and 0 < state[0]["step"].item() < 8
        return history, scaler.state_dict(), state[0]["step"]

    compare(program, device, atol=2e-3)


def test_a_skipped_first_step_does_not_dampen_the_second():
    compare(lambda T, device: scaled_steps(T, device, lambda p: T.optim.SGD(p, 0.1, 0.9, 0.5))[0], atol=2e-3)


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("way", ["hook", "wrapper"])
def test_the_program_does_not_hear_of_a_skipped_step(way, is_jitted):
    """Accelerate wraps `step` to learn whether its scheduler should advance."""

    def program(T, device):
        w, heard = T.ones(2, requires_grad=True), T.zeros(())
        optimizer, scaler = T.optim.Adam([w]), T.amp.GradScaler(device)
        if way == "hook":
            optimizer.register_step_post_hook(lambda *_: heard.add_(1))
        else:
            plain = optimizer.step
            optimizer.step = lambda: (heard.add_(1), plain())

        def step(x):
            optimizer.zero_grad()
            scaler.scale((w * x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        run = jitted(T, step) if is_jitted else step
        for value in 1.0, 1.0, 1.0, float("inf"), 1.0:
            run(T.tensor(value))
        return heard, w

    compare(program)


def test_own_optimizers_are_skipped_too():
    def program(T, device):
        class Plain(T.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.data.add_(p.grad, alpha=-0.1)

        return scaled_steps(T, device, lambda params: Plain(params, {}))[0]

    compare(program, atol=2e-3)


def test_a_scaled_step_reads_nothing_once_the_optimizer_has_state(monkeypatch):
    w = lazygrad.ones(2, requires_grad=True, device="cpu")
    optimizer, scaler = lazygrad.optim.AdamW([w]), lazygrad.amp.GradScaler("cpu")
    for value in 1.0, float("inf"), 1.0:
        scaler.scale(w.sum() * value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        monkeypatch.setattr(recorder, "download", lambda value: pytest.fail("a value was read"))
    monkeypatch.undo()
    assert optimizer.state[w]["step"].item() == 2


OPTIMIZERS = {
    "adam": lambda T, groups: T.optim.Adam(groups, 0.5),
    "fused": lambda T, groups: T.optim.Adam(groups, 0.5, fused=True),
    "momentum": lambda T, groups: T.optim.SGD(groups, 0.5, 0.9),
}


@pytest.mark.parametrize("kind, is_jitted", [*((kind, False) for kind in OPTIMIZERS), ("adam", True)])
def test_a_skipped_step_makes_no_state(kind, is_jitted):
    def program(T, device):
        early, late, states = T.ones(2, requires_grad=True), T.ones(2), []
        optimizer, scaler = OPTIMIZERS[kind](T, [{"params": [early]}, {"params": [late]}]), T.amp.GradScaler(device)

        def step(x):
            optimizer.zero_grad()
            scaler.scale((early * late * x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        run = jitted(T, step) if is_jitted else step
        for n, value in enumerate([float("inf"), 1.0, float("inf"), 2.0, float("inf"), 1.0]):
            late.requires_grad_(n >= 2)
            run(T.tensor(value))
            states.append(copy.deepcopy(optimizer.state_dict()["state"]))
        return states, early, late

    compare(program)


def test_order_of_calls_and_state():
    def program(T, device):
        p = T.ones(2, requires_grad=True)
        optimizer, scaler, off = T.optim.SGD([p], 0.1), T.amp.GradScaler("cpu"), T.amp.GradScaler("cpu", enabled=False)
        errors = [raised(scaler.update)]
        scaler.scale([p.sum()])[0].backward()
        errors += [raised(lambda f=f: f(optimizer)) for f in (scaler.unscale_,) * 2 + (scaler.step,) * 2]
        scaler.update(8.0)
        resumed = T.amp.GradScaler("cpu")
        resumed.load_state_dict(scaler.state_dict())
        return errors, p, resumed.scale(p), off.scale(p) is p, off.state_dict()

    compare(program)


def test_index_copy_promotes_on_the_cpu_unless_in_place():
    def program(T, device):
        x, at, source = T.ones(2, dtype=T.bfloat16), T.tensor([0]), T.tensor([0.1])
        with T.autocast("cpu"):
            refused = [raised(lambda: x.index_copy_(0, at, source)), raised(lambda: x.scatter_add(0, at, source))]
            return x.index_copy(0, at, source=source), refused

    compare(program)


def test_a_gpu_promotes_mixed_operands(device):
    if device == "cpu":
        pytest.skip("the CPU has other rules")

    def results(x, y):
        at = lazygrad.arange(3, device=device)
        products = [x.dot(y), x.cross(y, 0), lazygrad.tensordot(x, y, 1)]
        return [*products, x.scatter_add(0, at, src=y), x.index_put((at,), y)]

    half, full = lazygrad.tensor([1, 2, 3], device=device).half(), lazygrad.tensor([0.1, 0.2, 0.7], device=device)
    with lazygrad.autocast(device.partition(":")[0]):
        found = results(half, full)
        assert {y.dtype for y in results(half, half)} == {lazygrad.float16}
    for got, wanted in zip(found, results(half.float(), full), strict=True):
        assert got.dtype is lazygrad.float32 and lazygrad.allclose(got, wanted)


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_step_inside_a_block_goes_unseen_until_it_ends(cache_enabled):
    def program(T, device):
        layer, outputs = seeded(T, T.nn.Linear(2, 2)), []
        optimizer = T.optim.SGD(layer.parameters(), 0.25)
        for _ in range(2):
            with T.autocast("cpu", cache_enabled=cache_enabled):
                for _ in range(2):
                    outputs.append(layer(T.ones(1, 2)))
                    outputs[-1].sum().backward()
                    optimizer.step()
        return outputs, layer.weight

    compare(program)


@pytest.mark.skipif(lazygrad.get_default_device().type != "cpu" or lazygrad.cuda.is_available(), reason="has a GPU")
def test_a_scaler_for_a_missing_gpu_disables_itself():
    def program(T, device):
        with pytest.warns(UserWarning, match="(?i)disabl"):
            scaler = T.amp.GradScaler()
        return scaler.is_enabled(), scaler.scale(T.ones(1)), scaler.get_scale()

    compare(program)
