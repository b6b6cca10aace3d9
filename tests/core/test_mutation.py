"""Writes, aliases and views, and the gradients through them, against PyTorch."""

import random

import numpy as np
import pytest
import torch.utils.checkpoint  # noqa: F401
from oracle import compare, noise, raised
from weights import seeded

import lazygrad

VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[1],
    lambda x: x[:, ::2],
    lambda x: x.view(-1)[3:9],
    lambda x: x.diagonal(),
    lambda x: x.t()[1:].unsqueeze(0)[..., 2],
    lambda x: x.unfold(1, 2, 2),
]
WRITES = [
    lambda x, w: x.mul_(1.5),
    lambda x, w: x.add_(w),
    lambda x, w: x.copy_(w * 2),
    lambda x, w: x.copy_(w),
    lambda x, w: x.fill_(w),
    lambda x, w: x.zero_(),
    lambda x, w: x.copy_(x.clone().sin() * w),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_writes_through_views(seed):
    def program(T, device):
        choices = random.Random(seed)
        x, w = noise(T, device, 4, 4, grad=seed % 3 > 0), noise(T, device, grad=True, seed=1)
        base = x.clone()
        views = [view(base) for view in VIEWS]
        for _ in range(4):
            # PyTorch refuses a write through a view that is older than its base's history.
            target = choices.choice(views) if x.requires_grad else choices.choice(VIEWS)(base)
            choices.choice(WRITES)(target, w)
            if choices.random() < 0.3:
                choices.choice(views).tolist()
        seen = choices.choice(views)
        ((seen * seen).sum() + base.sum() * w).backward()
        return base, seen, x.grad, w.grad

    compare(program)


def test_aliases_share_writes_and_clones_do_not(device):
    def program(T, device):
        x = noise(T, device, 4, grad=True)
        detached, data, clone, part = x.detach(), x.data, x.detach().clone(), x.detach()[1:].clone()
        detached.add_(1)
        data[2] = 7
        return x, detached, data, clone, part

    compare(program, device)


def test_setting_data_leaves_old_aliases_behind():
    def program(T, device):
        x, new = noise(T, device, 2, grad=True), T.ones(3).double()
        old = x.detach()
        x.data = new
        new += 1
        (x * x).sum().backward()
        return x, old, x.grad

    compare(program)


def test_a_view_that_became_a_leaf_stays_one_after_an_update():
    def program(T, device):
        w = noise(T, device, 4).view(2, 2).requires_grad_()
        for _ in range(2):
            (w * w).sum().backward()
            with T.no_grad():
                w -= 0.1 * w.grad
        return w, w.grad, w.is_leaf

    compare(program)


@pytest.mark.parametrize("through", ["itself", "view", "detach", "data"])
def test_a_write_to_a_saved_tensor_is_noticed(through):
    def program(T, device):
        y = noise(T, device, 3, grad=True).exp()
        loss = y.sum()
        {"itself": y, "view": y[1:], "detach": y.detach(), "data": y.data}[through].add_(1)
        return raised(loss.backward)

    compare(program)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda T: T.ones(2, requires_grad=True).zero_(),
        lambda T: T.ones(2, requires_grad=True)[:1].fill_(1),
        lambda T: T.ones(2).copy_(T.ones(3)),
        lambda T: T.ones(1).expand(2).copy_(T.arange(2)),
        lambda T: T.ones(2).fill_(T.ones(2)),
        lambda T: T.ones(2, dtype=T.int8).fill_(1000),
        lambda T: T.ones(2, dtype=T.int8).add_(0.5),
    ],
)
def test_error(mistake):
    compare(lambda T, _: raised(lambda: mistake(T)) or pytest.fail("no error"))


def test_a_view_that_pytorchs_strides_allow_is_allowed():
    def program(T, device):
        y = (T.arange(12.0).reshape(3, 4).t() * 2).exp2()
        flat = y.t().view(-1)
        flat[1] = -1.0
        return flat, y

    compare(program)


USES_OF_A_VIEW = {
    "copy_": lambda T, x, view: x.copy_(view),
    "a slice": lambda T, x, view: x.__setitem__(slice(None), view),
    "indices": lambda T, x, view: x.__setitem__([2, 0, 1], view),
    "a mask": lambda T, x, view: x.__setitem__(x > 0, view),
    "fill_": lambda T, x, view: x.fill_(view[0]),
    "add_": lambda T, x, view: x.add_(view),
    "index_copy_": lambda T, x, view: x.index_copy_(0, T.arange(3), view),
    "stack": lambda T, x, view: x.copy_(T.stack([view] * 12)[5]),
    "collate": lambda T, x, view: x.copy_(T.utils.data.default_collate([view, view])[1]),
    "vmap": lambda T, x, view: x.copy_(T.func.vmap(lambda u: u)(view)),
    "grad": lambda T, x, view: x.copy_(T.func.grad(lambda u: (u * view).sum())(x.clone())),
    "checkpoint": lambda T, x, view: x.copy_(T.utils.checkpoint.checkpoint(T.sin, view, use_reentrant=False)),
    "a recurrent state": lambda T, x, view: x.copy_(seeded(T, T.nn.GRU(3, 3))(T.ones(2, 3), view[None])[1][0]),
    "double": lambda T, x, view: x.copy_(view.double()),
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", USES_OF_A_VIEW)
def test_a_view_has_the_history_that_its_base_got_after_it_was_taken(name, is_shared):
    def program(T, device):
        array, base, w = np.ones(3, np.float32), T.zeros(3), T.tensor([1.0, 2, 3], requires_grad=True)
        x, view = T.from_numpy(array) if is_shared else T.ones(3), base[:]
        base.copy_(w * w)
        USES_OF_A_VIEW[name](T, x, view)
        return T.autograd.grad(x.sum() + w.sum(), w)

    compare(program)


def test_a_row_that_is_assigned_reaches_views_arrays_and_version_checks():
    def program(T, device):
        x, w = T.zeros(3, 2, device=device), T.ones(3, 2, device=device, requires_grad=True)
        column, y = x[:, 1], (x * w).sum()
        x[1] = T.tensor([1, 2], device=device)
        array = x.numpy()
        x[2] = x[1] * 2
        seen = array.tolist()
        del array
        x[0] = T.tensor([0.5, 7.0], dtype=T.float64, device=device)
        return x, column, seen, x._version, raised(y.backward), raised(lambda: x.__setitem__(3, x[0] + 1))

    compare(program)


def test_pin_memory_copies_once():
    """PyTorch pins memory only on a machine with a GPU, so it cannot be the oracle."""
    x = lazygrad.zeros(2, device="cpu")
    pinned = x.pin_memory().add_(1)
    assert x.tolist() == [0, 0] and not x.is_pinned()
    assert pinned.pin_memory() is pinned and pinned[1:].is_pinned() and not pinned.clone().is_pinned()


def test_what_pytorch_pins_is_pinned(device, monkeypatch):
    """PyTorch pins only beside a GPU, so it cannot be asked here."""
    T, options = lazygrad, {"pin_memory": True, "device": "cpu"}
    made = [T.empty(2, **options), T.tensor([1], **options), T.arange(2, **options), T.rand(2, **options)]
    made += [T.full((2,), 1, **options), T.randperm(2, **options), T.ones_like(made[0], **options)]
    assert all(x.is_pinned() for x in made) and not T.zeros(2, pin_memory=True, device="meta").is_pinned()
    assert T.ones(2, device=device).to("cpu", non_blocking=True).is_pinned() == (device != "cpu")
    for gpus in 0, 1:
        monkeypatch.setattr(T.utils.data.dataloader, "cuda_count", lambda gpus=gpus: gpus)
        (batch,) = T.utils.data.DataLoader([{"x": (1.0, "name")}], pin_memory=True)
        assert batch["x"][0].is_pinned() == bool(gpus) and batch["x"][1] == ("name",)
