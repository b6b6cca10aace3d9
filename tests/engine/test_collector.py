"""Python's collector rests while a model is recorded, and is left as the program had it."""

import gc
import weakref

import pytest

import lazygrad as torch
from lazygrad import cpython

THRESHOLD = gc.get_threshold()


class Probe(torch.nn.Module):
    def forward(self, x, seen):
        seen.append(gc.isenabled())
        (x + 1).tolist()
        seen.append(gc.isenabled())
        raise KeyError


@pytest.mark.parametrize("enabled", [True, False])
def test_a_read_or_an_error_ends_the_pause(enabled):
    seen = []
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError):
            Probe()(torch.ones(2, device="cpu"), seen)
        with pytest.raises(RuntimeError):
            torch.nn.Linear(3, 3)(torch.ones(2))
        assert [*seen, gc.isenabled()] == [False, enabled, enabled]
    finally:
        gc.enable()


def test_a_history_over_many_reads_starts_few_collections():
    model, collections = torch.nn.Linear(4, 1, device="cpu"), []

    def episode():
        outputs = []
        for _ in range(200):
            outputs.append(model(torch.ones(4, device="cpu")).tanh())
            outputs[-1].item()
        torch.stack(outputs).sum().backward()
        del outputs
        model.weight.grad.tolist()

    episode(), episode(), gc.collect()
    gc.callbacks.append(note := lambda phase, _: collections.append(phase))
    try:
        episode()
    finally:
        gc.callbacks.remove(note)
    assert collections.count("start") <= 2


def test_a_history_that_outgrows_the_threshold_between_reads_soon_starts_no_collection():
    model, ones, collections = torch.nn.Linear(4, 1, device="cpu"), torch.ones(4, device="cpu"), []

    def step():
        x = model(ones)
        x.tolist()
        for _ in range(THRESHOLD[0]):
            x = x.tanh()
        (ones + 1).tolist()

    for _ in range(3):
        step()
    cpython.collector._allow(0)
    for _ in range(8):
        step()
    gc.callbacks.append(note := lambda phase, _: collections.append(phase))
    try:
        for _ in range(5):
            step()
    finally:
        gc.callbacks.remove(note)
    assert collections.count("start") <= 1


def test_a_steady_loop_collects_its_young_cycles_and_nothing_old():
    class Cycle:
        def __init__(self):
            self.parts = [self, *([] for _ in range(THRESHOLD[0]))]

    model, x, generations = torch.nn.Linear(4, 1, device="cpu"), torch.ones(4, device="cpu"), []
    model(x).sum().backward(), model.weight.grad.tolist(), gc.collect()
    for _ in range(THRESHOLD[2] + 1):  # so the next automatic collection may be a full one
        gc.collect(1)
    gc.callbacks.append(note := lambda _, info: generations.append(info["generation"]))
    try:
        cycle = weakref.ref(Cycle())
        for _ in range(3 * cpython.MAX_FLUSHES):
            with torch.no_grad():
                model(x).tolist()
    finally:
        gc.callbacks.remove(note)
    assert cycle() is None and 2 not in generations


def test_growing_memory_gives_the_program_its_threshold_back():
    x, kept, thresholds = torch.ones(1 << 22, device="cpu"), [], []
    for n in range(16):
        kept.append((x + n).realize())
        thresholds.append(gc.get_threshold())
    assert THRESHOLD in thresholds


def test_steps_of_training_start_few_collections():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, device="cpu") for _ in range(100)))
    optimizer, collections = torch.optim.SGD(model.parameters(), lr=0.1), []

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(4, device="cpu")).sum().backward()
            optimizer.step()

    train(3)
    gc.callbacks.append(note := lambda phase, _: collections.append(phase))
    try:
        train(cpython.MAX_FLUSHES)
    finally:
        gc.callbacks.remove(note)
    assert collections.count("start") <= 2


@pytest.mark.parametrize("with_history", [False, True])
def test_cycles_that_hold_tensors_are_still_collected(with_history):
    model, x = torch.nn.Linear(4, 1 << 16, device="cpu"), torch.ones(1, 4, device="cpu")
    gc.collect()
    before, most = torch.stats().bytes_in_use, 0
    with torch.set_grad_enabled(with_history):
        for _ in range(1500):
            cycle = [model(x).realize(), *([] for _ in range(20))]
            cycle.append(cycle)
            most = max(most, torch.stats().bytes_in_use - before)
    assert most < 100 << 20  # of 375 MiB in all
