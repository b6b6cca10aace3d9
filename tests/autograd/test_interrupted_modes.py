"""Ctrl-C leaves the grad mode as it was, wherever it arrives."""

import contextlib
import itertools
import subprocess
import sys

import lazygrad


def _interrupt(action, count):
    """Raise at that one of the places where Python handles signals: entering a function, and after a native call."""
    places = itertools.count()

    w = lazygrad.ones(2, device="cpu", requires_grad=True)  # a new one, so that no pending work piles up
    optimizer = lazygrad.optim.SGD([w], 0.1)

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == count:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action(w, optimizer)
    except KeyboardInterrupt:
        assert lazygrad.is_grad_enabled() and not lazygrad.is_inference_mode_enabled(), (action.__name__, count)
    finally:
        sys.setprofile(None)
    return next(places) > count


def _interrupt_everywhere():
    class Double(lazygrad.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    def blocks(w, optimizer):
        with lazygrad.no_grad(), lazygrad.enable_grad(), lazygrad.inference_mode():
            lazygrad.no_grad()(w.neg)()

    def step(w, optimizer):
        Double.apply(w).sum().backward()
        optimizer.step()
        lazygrad.func.grad(lazygrad.sum)(w)

    for action in blocks, step:
        _interrupt(action, -1)  # which traces its operations
        assert next(count for count in range(5000) if not _interrupt(action, count)) > 10


def test_no_interrupt_leaves_grad_mode_off():
    subprocess.run([sys.executable, __file__], check=True, timeout=60)


def test_a_switch_lets_errors_pass_and_works_in_an_exit_stack():
    switch = lazygrad.no_grad()
    with contextlib.ExitStack() as stack:
        stack.enter_context(switch)
        with contextlib.suppress(KeyError), switch:
            {}[0]
        assert not lazygrad.is_grad_enabled()
    assert lazygrad.is_grad_enabled()


if __name__ == "__main__":
    _interrupt_everywhere()
