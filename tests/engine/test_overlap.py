"""A loop that reads its loss does not wait for the work that a GPU has behind that loss."""

import contextlib
import ctypes
import functools
import math

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad as lg
from lazygrad.engine import overlap, recorder
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda.device import CudaDevice
from lazygrad.runtime.memory import Buffer


@pytest.fixture
def events(device, monkeypatch):
    """What the device is asked for, in order: "plan" for a launch, and "wait" for all its work so far."""
    if device == "cpu":
        pytest.skip("the host does this device's work itself")
    opened, found, run = open_device(device), [], recorder.executor._launch
    read_bytes = opened.read_bytes

    def noting_run(job, where, *rest):
        found.extend(["plan"] * (where != "cpu"))
        run(job, where, *rest)

    monkeypatch.setattr(recorder.executor, "_launch", noting_run)
    monkeypatch.setattr(opened, "read_bytes", lambda *args: found.append("wait") or read_bytes(*args))
    monkeypatch.setattr(overlap, "runs_beside_host", lambda name: name == opened.name)
    monkeypatch.setattr(overlap, "MIN_FORWARD_BYTES", 3 * overlap.CALL_BYTES)
    monkeypatch.setattr(recorder.thread, "tape", recorder.Tape())
    return found


def training(T, device):
    """A function that takes one step, and gives its loss unread."""
    weights = [(noise(T, device, 6, 6, seed=n) / 3).requires_grad_() for n in range(3)]
    optimizer, x = T.optim.AdamW(weights, 0.05), noise(T, device, 4, 6, seed=9)

    def step(labels=None):
        y = x
        for w in weights:
            y = (y @ w).tanh()
        loss = y.square().mean() if labels is None else T.nn.functional.cross_entropy(y, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def warm(device):
    step = training(lg, device)
    for _ in range(3):
        step().item()
    return step


def test_the_forward_pass_starts_first_and_its_loss_needs_no_wait(device, events):
    step = warm(device)
    events.clear()
    built = lg.stats().plans_built
    losses = [step().item() for _ in range(3)]
    assert events == ["plan", "plan"] * 3 and lg.stats().plans_built == built
    assert losses[0] > losses[1] > losses[2]


def test_the_flags_of_a_loss_need_no_wait_either(device, events):
    step, labels = training(lg, device), lambda: noise(lg, device, 4).abs().long() % 6
    for _ in range(3):
        step(labels()).item()
    events.clear()
    loss = step(labels())
    assert loss._value().checks
    loss.item()
    assert events == ["plan", "plan"]


def test_a_loop_that_reads_nothing_keeps_one_plan_a_step(device, events):
    step = warm(device)
    step()
    events.clear()
    step(), step()
    assert events == ["plan", "plan"]


@pytest.mark.parametrize(
    ("reads", "expected"), [("r-r-r-", "111111"), ("r---r---", "11111111"), ("rrrr--", "112221")], ids=str
)
def test_a_step_is_split_only_after_two_steps_that_read(device, events, reads, expected):
    step, plans = warm(device), ""
    step(), step()
    for read in reads:
        events.clear()
        loss = step()
        plans += str(events.count("plan"))
        if read == "r":
            loss.item()
    assert plans == expected


def test_a_short_forward_pass_stays_in_the_steps_plan(device, events, monkeypatch):
    monkeypatch.setattr(overlap, "MIN_FORWARD_BYTES", 100 * overlap.CALL_BYTES)
    step = warm(device)
    events.clear()
    step().item()
    assert events[-1] == "wait" and events.count("wait") == 1


def test_the_first_step_is_not_split_if_it_has_huge_logits(device, events, monkeypatch):
    monkeypatch.setattr(overlap.chunks, "MIN_BYTES", 4 * 6 * 4)
    step, splits = training(lg, device), []
    for _ in range(3):
        step().item()
        splits.append(recorder.thread.tape.was_split)
    assert splits == [False, True, True]


def test_losses_are_right_whenever_they_are_read(device, events):
    def program(T, device):
        step, kept, read = training(T, device), [], []
        for i in range(70):
            kept.append(step().detach())
            if i % 5 < 3:
                read.append(kept[i - i % 3].item())
        return read, [x.item() for x in kept], (kept[-1] * 2).item()

    compare(program, device)


def test_cuda_copies_each_scalar_before_its_slot_is_used_again():
    memory, queued = np.arange(100, dtype=np.int64), []

    class Driver(contextlib.nullcontext):
        """Copies happen only when an event is waited for, and only those from before it."""

        new_event, record = staticmethod(object), staticmethod(queued.append)
        allocate_pinned = staticmethod(functools.partial(np.zeros, dtype=np.uint8))

        def copy_out(self, data, address):
            queued.append((data, address))

        def wait(self, event):
            while event in queued:
                if isinstance(copy := queued.pop(0), tuple):
                    ctypes.memmove(copy[0].ctypes.data, copy[1], copy[0].nbytes)

    device = object.__new__(CudaDevice)
    device.driver = Driver()
    downloads = [device.start_download(Buffer(8, memory[n:].ctypes.data), 8) for n in range(100)]
    assert queued and [x.wait().view(np.int64).item() for x in downloads] == memory.tolist()


def test_a_write_to_a_loss_shows(device, events):
    loss = warm(device)().detach()
    before = loss.item()
    assert loss.mul_(2).item() == 2 * before


def test_a_bad_label_is_raised_by_the_loss_that_was_copied_early(device, events):
    step, scores = training(lg, device), noise(lg, device, 4, 6)
    for _ in range(3):
        step((scores @ scores.T).sum(1).long().clamp(0, 5)).item()
    with pytest.raises(IndexError):
        step((scores @ scores.T).sum(1).long().clamp(6, 7)).item()


QUESTIONS = {
    "whether a mask is full": lambda T, ids, loss: (ids != 0).all(),
    "the longest row": lambda T, ids, loss: ids.bool().sum(1).max(),
    "positions": lambda T, ids, loss: (ids.bool().cumsum(1) - T.arange(3, device=ids.device)).diff(),
    "whether the loss is finite": lambda T, ids, loss: loss.isnan() | loss.isinf() | (loss > 1e3),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_cpu_answers_what_follows_exactly_from_what_the_host_has(device, events, name):
    step, rows = warm(device), [[4, 7, 0], [5, 0, 0]]
    loss = step()
    events.clear()
    answer = QUESTIONS[name](lg, lg.tensor(rows, device=device), loss)
    early = answer.tolist()
    assert not events
    assert early == answer.realize().tolist() and events == ["plan", "wait"]


@pytest.mark.parametrize("function", [lg.exp, lambda x: x * 3, lg.Tensor.long, lambda x: x.half().view(lg.int16)])
def test_the_gpu_computes_what_another_device_could_round_otherwise(device, events, function):
    warm(device)()
    events.clear()
    function(lg.tensor([0.1, math.pi], device=device)).tolist()
    assert events == ["plan", "wait"]
