"""When a view takes its history from its base again: after a write that counts in `_version`, and only then."""

import itertools

import pytest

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
