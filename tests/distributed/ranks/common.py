"""A small model whose sizes divide by no number of ranks, and how to train it on a part of each batch."""

import contextlib
import functools
import re

import numpy as np

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn

WORDS, WIDTH, BATCH, STEPS = 11, 7, 13, 20


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=17):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Model(nn.Module):
    """It has a tied weight, a frozen one, and one with no dimensions."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.blocks[0].up.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain


def batch(step, whole=False):
    """The ranks' parts have different sizes."""
    pairs = np.random.default_rng(step).integers(WORDS, size=(2, BATCH))
    return map(torch.tensor, pairs if whole else pairs[:, dist.get_rank() :: dist.get_world_size()])


def loss_of(model, tokens, targets, whole=False):
    """Its average over the ranks is the mean over the whole batch."""
    total = nn.functional.cross_entropy(model(tokens), targets, reduction="sum")
    return total * ((1 if whole else dist.get_world_size()) / BATCH)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def train(model, optimizer, steps, whole=False, reads=lambda step: None):
    """`reads` says when this rank reads the loss in a step, which cuts its plans where the others do not."""
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, *batch(step, whole), whole)
        if reads(step) == "before backward":
            loss.item()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if reads(step) == "after the step":
            loss.item()


def arrays(state):
    return {name.removeprefix("module."): x.detach().float().cpu().numpy() for name, x in state.items()}


@functools.cache
def trained_alone(steps=STEPS):
    model = Model()
    train(model, sgd(model), range(steps), whole=True)
    return arrays(model.state_dict())


def assert_close(got, want, tolerance=1e-5):
    """Of two dicts of arrays. Returns the largest difference."""
    assert [(name, x.shape) for name, x in got.items()] == [(name, x.shape) for name, x in want.items()]
    errors = {name: float(np.abs(got[name] - want[name]).max()) for name in want}
    assert all(error <= tolerance for error in errors.values()), errors
    return max(errors.values())


def assert_equal_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    assert all(x == value for x in everyone), everyone


@contextlib.contextmanager
def raises(kind, pattern):
    """As pytest's, which would take longer to import than most checks take."""
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error), re.DOTALL), error
    else:
        raise AssertionError(f"no {kind.__name__} that matches {pattern!r}")


def start_afresh():
    """With a new process group, after one has failed."""
    backend = dist.get_backend()
    dist.destroy_process_group()
    dist.init_process_group(backend)
