"""A jitted training step follows what a training script changes between steps, and inside them."""

import copy
import gc

import pytest
from jitted import Counted, jitted
from oracle import assert_same, compare, noise

import lazygrad as torch
from lazygrad.engine.record import known


def network(T, device, *middle):
    model = T.nn.Sequential(T.nn.Linear(6, 8, bias=False), *middle, T.nn.Tanh(), T.nn.Linear(8, 3)).to(device)
    with T.no_grad():
        for seed, p in enumerate(model.parameters()):
            p.copy_(noise(T, device, *p.shape, seed=seed) / 2)
    return model


def batch(T, device, seed):
    return noise(T, device, 8, 6, seed=seed), T.tensor([(n + seed) % 3 for n in range(8)], device=device)


def stepper(T, model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = T.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def state_of(model):
    return model.state_dict(), [p.grad for p in model.parameters()]


def test_a_step_follows_its_scheduler_and_keeps_statistics_and_gradients(device):
    def program(T, device):
        model, seen = network(T, device, T.nn.BatchNorm1d(8)), []
        optimizer = T.optim.AdamW(model.parameters())
        scheduler = T.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        step = jitted(T, stepper(T, model, optimizer), most=2)
        for n in range(8):
            seen += [step(*batch(T, device, n)), model[0].weight.grad]
            scheduler.step()
        return seen, state_of(model), [state["step"].item() for state in optimizer.state.values()]

    compare(program, device, rtol=1e-3, atol=1e-4)


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


def decay_rate(optimizer, _):
    optimizer.param_groups[0]["lr"] *= 0.8


INSIDE = {
    "a scheduler": (lambda optimizer, scheduler, n: scheduler.step(), 3),
    "a rate that is given": (lambda optimizer, scheduler, n: set_rate(optimizer, n), 2),
    "a rate that is computed": (lambda optimizer, scheduler, n: set_rate(optimizer, n / 2), 9),
    "a rate that decays": (lambda optimizer, scheduler, n: decay_rate(optimizer, n), 9),
    "a decay that starts": (lambda optimizer, scheduler, n: optimizer.param_groups[0].update(weight_decay=n), 9),
    "a scheduler that is read": (lambda optimizer, scheduler, n: (scheduler.step(), scheduler.get_last_lr()), 9),
}


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", INSIDE)
def test_settings_that_the_step_itself_changes(name):
    def program(T, device):
        model, (change, most) = network(T, device), INSIDE[name]
        optimizer = T.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler, step = T.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), stepper(T, model, optimizer)
        whole = jitted(T, lambda x, y, n: (change(optimizer, scheduler, n), step(x, y)), most)
        numbers = [0.1, 0.2, 0.3, 0.0, 0.2, 0.1, 0.3, 0.0, 0.2] if most > 2 else [0.1, 0.2, 0.3, 0.1, 0.2]
        seen = [(whole(*batch(T, device, i), n), optimizer.param_groups[0]["lr"]) for i, n in enumerate(numbers)]
        return seen, state_of(model)

    compare(program)


def test_a_group_that_the_step_holds_by_itself():
    def program(T, device):
        model = network(T, device)
        optimizer = T.optim.SGD(model.parameters(), lr=0.1)
        step, (group,) = stepper(T, model, optimizer), optimizer.param_groups
        whole = jitted(T, lambda x, y, n: (group.update(lr=n / 10), step(x, y)))
        return [whole(*batch(T, device, i), n) for i, n in enumerate([1, 3, 1, 3, 1])], state_of(model)

    compare(program)


def rebind_data(T, model, optimizer):
    model[0].weight.data = model[0].weight.data * 0.5


def replace_parameter(T, model, optimizer):
    model[2].bias = T.nn.Parameter(T.ones(3))
    optimizer.add_param_group({"params": [model[2].bias], "lr": 0.1})


def reload(T, model, optimizer):
    model.load_state_dict({name: x * 0.5 for name, x in model.state_dict().items()})
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


BETWEEN = {
    "data": (rebind_data, 2),
    "settings": (lambda T, model, optimizer: optimizer.param_groups[0].update(eps=0.1, betas=(0.5, 0.6)), 2),
    "a decay": (lambda T, model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5), 3),
    "a step count": (lambda T, model, optimizer: optimizer.state[model[0].weight]["step"].fill_(50), 2),
    "a parameter": (replace_parameter, 4),
    "a frozen layer": (lambda T, model, optimizer: model[0].requires_grad_(False), 3),
    "a layer": (lambda T, model, optimizer: model.append(T.nn.ReLU()), 3),
    "a hook": (lambda T, model, optimizer: model[0].register_forward_hook(lambda _, x, y: y * 2), 3),
    "checkpoints": (reload, 3),
    "cleared state": (lambda T, model, optimizer: optimizer.state.clear(), 4),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_changes_between_steps(name):
    def program(T, device):
        model, (change, most) = network(T, device), BETWEEN[name]
        optimizer = T.optim.Adam(model.parameters(), lr=0.02)
        step = jitted(T, stepper(T, model, optimizer), most)
        losses = [step(*batch(T, device, n)) for n in range(4)]
        change(T, model, optimizer)
        return losses, [step(*batch(T, device, n)) for n in range(4)], state_of(model)

    compare(program, rtol=1e-3, atol=1e-4)


def test_train_and_eval_modes():
    def program(T, device):
        model, seen = network(T, device, T.nn.BatchNorm1d(8)), []
        forward = jitted(T, model, most=2)
        train, evaluate = (jitted(T, lambda x, on=on: model.train(on)(x), most=2) for on in (True, False))
        for n in range(4):
            x = noise(T, device, 8, 6, seed=n)
            seen += [train(x), model.training, forward(x), evaluate(x), model[1].training, forward(x), evaluate(x)]
        return seen, model.state_dict()

    compare(program)


def test_gradients_accumulate_across_calls():
    def program(T, device):
        model, losses = network(T, device), []
        optimizer = T.optim.SGD(model.parameters(), lr=0.1)

        def accumulate(x, y, update):
            loss = T.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            if update:
                T.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        step = jitted(T, accumulate, most=3)
        for n in range(11):
            losses.append(step(*batch(T, device, n), n % 3 == 2))
        return losses, state_of(model)

    compare(program)


def test_an_update_written_by_hand():
    def program(T, device):
        model, total = network(T, device), T.zeros(())

        def body(x, y, rate):
            loss = T.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            total.add_(loss.detach())
            for p in model.parameters():
                p.data = p.data - rate * p.grad
                p.grad = None

        step = jitted(T, body, most=2)
        return [step(*batch(T, device, n), 0.3 / (n + 1)) for n in range(6)], total, state_of(model)

    compare(program)


def own_optimizer(T, params, counts):
    class Signs(T.optim.Optimizer):
        @T.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state.update(step=1, mean=T.zeros_like(p))
                    state["step"] += counts
                    p.sub_(state["mean"].lerp_(p.grad, 0.5).tanh() * (group["lr"] / state["step"]))

    return Signs(params, {"lr": 0.1})


@pytest.mark.parametrize("counts", [0, 1])
def test_an_optimizer_of_the_user(counts):
    def program(T, device):
        model = network(T, device)
        optimizer = own_optimizer(T, model.parameters(), counts)
        step = jitted(T, stepper(T, model, optimizer), most=8 if counts else 3)
        for n in range(8):
            step(*batch(T, device, n))
            set_rate(optimizer, 0.1 if n < 4 else 0.3)
        return state_of(model)

    compare(program)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_bad_index_is_raised_by_its_loss_and_updates_nothing(device, is_own):
    model = network(torch, device)
    optimizer = own_optimizer(torch, model.parameters(), 0) if is_own else torch.optim.SGD(model.parameters(), 0.1)
    step, (x, y) = Counted(stepper(torch, model, optimizer), most=2), batch(torch, device, 0)
    losses = [step(x, y).item() for _ in range(3)]
    before = model[0].weight.tolist()
    with pytest.raises(IndexError, match=r"out of bounds.*test_steps\.py"):
        step(x, y + 1).item()
    assert model[0].weight.tolist() == before and step(x, y).item() < losses[-1]
    assert model[0].weight.tolist() != before


def test_an_index_that_a_replay_has_overwritten_is_checked_again(device, monkeypatch):
    monkeypatch.setattr(known, "contents", lambda value: None)  # as on a GPU, so that the checks are deferred
    table, position, rows = torch.arange(4.0, device=device), torch.tensor([0], device=device), []
    advance = Counted(lambda: position.add_(1), most=1)
    for _ in range(4):
        advance()
        rows.append(table.index_select(0, position).realize())
    assert [x.item() for x in rows[:3]] == [1, 2, 3]
    with pytest.raises(IndexError):
        rows[3].item()


def test_a_scaler_skips_overflows_and_moves_its_scale():
    def program(T, device):
        model, scales = network(T, device), []
        optimizer, scaler = T.optim.SGD(model.parameters(), 0.1, 0.9), T.GradScaler(device, 8.0, growth_interval=2)

        def body(x, y, factor):
            optimizer.zero_grad()
            scaler.scale(T.nn.functional.cross_entropy(model(x), y) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

        step = jitted(T, body, most=3)
        for n, factor in enumerate([1.0, 2.0, 1.0, 1.0, float("inf"), 1.0, 1.0, 1.0]):
            step(*batch(T, device, n), factor)
            scales.append(scaler.get_scale())
        return scales, state_of(model)

    compare(program)


def test_dropout_trains_as_without_jit_in_settled_memory(device):
    def train(wrapped):
        gc.collect()
        torch.manual_seed(0)
        model, losses, counts = network(torch, device, torch.nn.Dropout(0.3)), [], []
        step = wrapped(stepper(torch, model, torch.optim.AdamW(model.parameters(), 0.05)))
        for n in range(10):
            model[1].p = 0.3 if n < 4 else 0.5
            losses.append(step(*batch(torch, device, 0)).item())
            counts.append((torch.stats().plans_built, torch.stats().bytes_in_use))
        assert set(counts[6:]) == {counts[6]}
        return losses

    assert_same(train(lambda step: Counted(step, most=3)), train(lambda step: step))


KEPT = {
    "itself": lambda g: g,
    "an alias": lambda g: g.detach(),
    "a view": lambda g: g[0],
    "a clone": lambda g: g.clone(),
    "a pending use": lambda g: g * 2,
    "a stored reshape": lambda g: (flat := g.view(-1).clone(), flat.tolist())[0],
}


@pytest.mark.parametrize("name", KEPT)
def test_a_replay_spares_the_gradients_and_parameters_that_the_program_keeps(name):
    def program(T, device):
        model, kept = network(T, device), []
        step = jitted(T, stepper(T, model, T.optim.SGD(model.parameters(), 0.1)), most=1)
        for n in range(9):
            step(*batch(T, device, n))
            kept += [KEPT[name](model[0].weight.grad), KEPT[name](model[2].weight.detach().clone())] if n % 3 else []
        return kept, state_of(model)

    compare(program)


def test_a_cache_is_written_in_its_own_memory():
    cache, addresses = noise(torch, "cpu", 8, 4), []
    f = torch.jit(lambda row: (row.mul_(2), cache.sum())[1])
    for n in range(4):
        f(cache[n])
        addresses.append(cache._value().buffer.handle)
    assert len(set(addresses)) == 1


def test_parameters_are_updated_in_their_own_memory():
    model = network(torch, "cpu")
    step, addresses = torch.jit(stepper(torch, model, torch.optim.Adam(model.parameters()))), []
    for n in range(6):
        step(*batch(torch, "cpu", n))
        addresses.append([x._value().buffer.handle for p in model.parameters() for x in (p, p.grad)])
    assert addresses[3] == addresses[4] == addresses[5]
