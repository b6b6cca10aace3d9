"""When a view takes its history from its base again: after a write that counts in `_version`, and only then."""

import itertools

import pytest
from oracle import compare

import lazygrad

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


class Views:
    """`whole` and `part` are views of `base`, and `part` was taken from `whole`."""

    def __init__(self, T, is_shared):
        self.T, self.base, self.seen = T, T.arange(1.0, 5.0, device="cpu"), []
        self.array = self.base.numpy() if is_shared else None
        self.addend, self.whole = T.ones(4, device="cpu", requires_grad=True), self.base.view(2, 2)
        self.take_part()

    def take_part(self):
        self.part = self.whole[1:]

    def track_base(self):
        self.base.requires_grad_()

    def freeze_base(self):
        self.base.requires_grad_(False)

    def track_view(self):
        if self.whole.is_leaf:  # PyTorch looks at a view's history only when asked, and has two answers otherwise
            self.whole.requires_grad_()

    def hook_part(self):
        if not self.part.is_leaf:  # PyTorch crashes on a view that requires grad only through its base
            self.part.retain_grad()
            self.part.register_hook(lambda g: self.seen.append(g.tolist()))

    def write(self):
        with self.T.no_grad():
            self.base.mul_(2)

    def write_with_history(self):
        self.base.add_(self.addend)

    def write_data(self):
        self.base.data.mul_(2)

    def use(self):
        return self.part * 1, self.whole * 1

    def outcome(self, actions):
        for action in actions:
            action(self)
        if (loss := (self.part * 3).sum() + (self.whole * 5).sum()).requires_grad:
            loss.backward()
        tensors = self.base, self.whole, self.part, self.addend
        gradients = [x.grad if x.grad is None else x.grad.tolist() for x in tensors]
        return gradients, [(x.requires_grad, x.is_leaf) for x in (self.whole, self.part)], self.seen


ACTIONS = [Views.take_part, Views.track_base, Views.freeze_base, Views.track_view, Views.hook_part, Views.use]
ACTIONS += [Views.write, Views.write_with_history, Views.write_data]


@pytest.mark.parametrize("is_shared", [False, True])
def test_every_short_sequence(is_shared):
    compared = 0
    for actions in itertools.product(ACTIONS, repeat=4):
        try:
            expected = Views(torch, is_shared).outcome(actions)
        except RuntimeError:
            continue
        assert Views(lazygrad, is_shared).outcome(actions) == expected, [x.__name__ for x in actions]
        compared += 1
    assert compared > 3000


@pytest.mark.parametrize(
    "write", ["view.mul_(3)", "view[:1].exp_()", "view.copy_(x[1:])", "view[0] = 2", "view.zero_()"]
)
def test_the_gradient_of_a_write_passes_by_the_earlier_hooks_of_a_view(write):
    def program(T, device):
        x, seen = T.ones(3, requires_grad=True), []
        view = (base := x * 2)[:2]
        view.register_hook(lambda g: seen.append(g.clone()) or g * 10)
        before = view * 5
        exec(write, {"view": view, "x": x})
        (before.sum() + view.sum() + base.sum()).backward()
        return x.grad, seen

    compare(program)


def test_a_tensor_keeps_its_hooks_when_it_is_detached_in_place():
    def program(T, device):
        state = T.ones(2, requires_grad=True) * 2
        state.register_hook(lambda g: g * 10)
        state.register_hook(lambda g: g * 0).remove()
        state.detach_().requires_grad_().sum().backward()
        return state.grad

    compare(program)
