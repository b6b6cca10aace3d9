"""Code that follows pending calls gives the same results wherever a flush comes: from a handler, or from growth."""

import itertools
import signal
import sys

import numpy as np
import pytest
from oracle import computed, noise

import lazygrad as lg
from lazygrad.engine import recorder
from lazygrad.utils.checkpoint import checkpoint


def attention(x, w):
    scores = (q := x @ w) @ q.mT
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ q


def checkpointed(x, w):
    return checkpoint(lambda y: (y @ w).max(-1).values.sin(), x, use_reentrant=False)


def known_index(x, w):
    return w[(lg.tensor([2, 0, 1])[1:] * 2).flip(0)]


def refusable_write(x, w):
    y = x[0] * 2
    y[computed(lg, [1])] = 5
    return y * w


def two_casts(x, w):
    with lg.autocast("cpu"):
        return lg.nn.functional.linear(x * 2, w) + lg.nn.functional.linear(x * 3, w)


@pytest.fixture(params=[attention, checkpointed, known_index, refusable_write, two_casts])
def forward_and_check(request):
    """The forward pass, and a check of its result and its gradient against an undisturbed run."""
    with lg.device("cpu"):
        x, w = noise(lg, "cpu", 1, 4, 4), noise(lg, "cpu", 4, 4, seed=1, grad=True)

        def outcome(y):
            return np.concatenate([np.ravel(z.tolist()) for z in (y, *lg.autograd.grad(y.sum(), w))])

        want = outcome(request.param(x, w))
        tolerance = 2e-2 if request.param is two_casts else 1e-5
        yield lambda: request.param(x, w), lambda y: np.allclose(outcome(y), want, tolerance, tolerance)


def test_a_signal_handler_may_flush_at_any_moment(forward_and_check):
    forward, is_right = forward_and_check
    handler, profile = signal.signal(signal.SIGUSR1, lambda *_: recorder.flush_held()), sys.getprofile()

    def count(frame, event, argument):
        if event in ("call", "c_return") and next(events) == at:
            signal.raise_signal(signal.SIGUSR1)

    try:
        for at in itertools.count(1):
            events = itertools.count(1)
            sys.setprofile(count)
            y = forward()
            sys.setprofile(profile)
            assert is_right(y), at
            if next(events) <= at:
                break
    finally:
        sys.setprofile(profile)
        signal.signal(signal.SIGUSR1, handler)


def test_the_pending_work_may_reach_its_limit_at_any_call(forward_and_check, monkeypatch):
    forward, is_right = forward_and_check
    for room in range(14):
        recorder.flush_held()
        held = [lg.ones(1) for _ in range(20 - room)]
        with monkeypatch.context() as patches:
            patches.setattr(recorder, "MAX_PENDING_CALLS", 20)
            y = forward()
        assert is_right(y), len(held)
