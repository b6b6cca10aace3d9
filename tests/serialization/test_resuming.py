"""Training that one framework has saved goes on in the other, with the losses of a run that never stopped."""

import operator

import pytest
import torch
from checkpoints import DIRECTIONS, saved
from oracle import noise

import lazygrad as lg

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS, PAUSE = 9, 4


def halving(step):
    return 0.5 ** (step / 3)


def sequence(L, optimizer):
    parts = [L.LinearLR(optimizer, 0.2, total_iters=2), L.StepLR(optimizer, 2, 0.5), L.CosineAnnealingLR(optimizer, 3)]
    return L.SequentialLR(optimizer, parts, [2, 6])


RUNS = [
    ("AdamW", {}, lambda L, o: L.OneCycleLR(o, 0.1, STEPS + 1, three_phase=True)),
    ("AdamW", {}, sequence),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}, lambda L, o: L.CosineAnnealingLR(o, 6)),
    ("Adam", {}, lambda L, o: L.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9)),
    ("Adam", {}, lambda L, o: L.LambdaLR(o, halving)),
    ("SGD", {"momentum": 0.9, "nesterov": True}, lambda L, o: L.MultiStepLR(o, [2, 6, 6], 0.5)),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}, lambda L, o: L.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2")),
    ("SGD", {}, lambda L, o: L.CyclicLR(o, 0.01, 0.1, 2, scale_fn=halving, cycle_momentum=False)),
    ("SGD", {}, lambda L, o: L.ReduceLROnPlateau(o, "max", 0.5, patience=1, threshold=9)),
    ("SGD", {}, lambda L, o: (torch if L is torch.optim.lr_scheduler else lg).optim.swa_utils.SWALR(o, 0.01, 7)),
    ("RMSprop", {"momentum": 0.5, "centered": True}, lambda L, o: L.CosineAnnealingWarmRestarts(o, 2, 2)),
    ("Adagrad", {"lr_decay": 0.1}, lambda L, o: L.PolynomialLR(o, 7, 2)),
    ("Adadelta", {}, lambda L, o: L.ChainedScheduler([L.ConstantLR(o, 0.5, 6), L.ExponentialLR(o, 0.9)])),
    ("Adamax", {}, lambda L, o: L.MultiplicativeLR(o, halving)),
    ("NAdam", {}, lambda L, o: L.StepLR(o, 3, 0.5)),
    ("RAdam", {}, lambda L, o: L.LinearLR(o, 0.1, total_iters=7)),
    ("LBFGS", {"max_iter": 2}, lambda L, o: L.StepLR(o, 3, 0.5)),
]


def start(T, device, name, settings, schedule):
    model = T.nn.Sequential(T.nn.Linear(4, 6, bias=False), T.nn.BatchNorm1d(6), T.nn.Tanh(), T.nn.Linear(6, 2))
    for p in model.to(device).parameters():
        p.data.copy_(noise(T, device, *p.shape))
    optimizer = getattr(T.optim, name)(model.parameters(), lr=0.03, **settings)
    scaler = T.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled=name == "Adam")
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule(T.optim.lr_scheduler, optimizer),
        "scaler": scaler,
    }


def train(T, device, parts, steps):
    """The loss, the rate and the scale of each step."""
    model, optimizer, schedule, scaler = operator.itemgetter("model", "optimizer", "schedule", "scaler")(parts)

    def closure():
        optimizer.zero_grad()
        loss = (model(noise(T, device, 8, 4)) - 1).square().mean()
        scaler.scale(loss).backward()
        return loss

    history = []
    for _ in range(steps):
        loss = closure().item()
        optimizer.step(closure) if isinstance(optimizer, T.optim.LBFGS) else scaler.step(optimizer)
        scaler.update()
        schedule.step(*[loss] * isinstance(schedule, T.optim.lr_scheduler.ReduceLROnPlateau))
        history += [loss, optimizer.param_groups[0]["lr"], scaler.get_scale()]
    return history


def structure(x):
    """Its keys at every depth, with the dtypes and shapes of its tensors."""
    if isinstance(x, dict):
        return {key: structure(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [structure(item) for item in x]
    return (x.dtype, x.shape) if isinstance(x, torch.Tensor) else None


@pytest.mark.parametrize("run", RUNS, ids=[f"{number}-{run[0]}" for number, run in enumerate(RUNS)])
def test_training_resumes_in_the_other_framework(run, device):
    places = {lg: device, torch: "cpu"}
    unbroken = train(torch, "cpu", start(torch, "cpu", *run), STEPS)[3 * PAUSE :]
    for writer, reader in DIRECTIONS[1:]:
        before, after = start(writer, places[writer], *run), start(reader, places[reader], *run)
        train(writer, places[writer], before, PAUSE)
        checkpoint = reader.load(saved(writer, {name: x.state_dict() for name, x in before.items()}), "cpu")
        for name, part in after.items():
            part.load_state_dict(checkpoint[name])
        whole = reader.load(saved(writer, before), places[reader], weights_only=False)
        # PyTorch cannot go on with a pickled LBFGS, even one of its own.
        for parts in [after] if run[0] == "LBFGS" else [after, whole]:
            assert train(reader, places[reader], parts, STEPS - PAUSE) == pytest.approx(unbroken, rel=2e-3)


@pytest.mark.parametrize("run", [run for run in RUNS if run[0] != "LBFGS"])
def test_an_optimizers_state_dict_has_the_keys_and_dtypes_of_pytorchs(run):
    states = []
    for T in lg, torch:
        train(T, "cpu", parts := start(T, "cpu", *run), 1)
        states.append(structure(torch.load(saved(T, parts["optimizer"].state_dict()))))
    assert states[0] == states[1]
