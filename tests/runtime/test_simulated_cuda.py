"""Programs on the CUDA runtime, over a simulated driver whose stream lags as far behind the host as it may."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import simulated_cuda

import lazygrad as torch
from lazygrad.core.device import _usable
from lazygrad.core.downloads import read_later
from lazygrad.engine import recorder
from lazygrad.engine.plans import cache
from lazygrad.engine.record import lazy
from lazygrad.runtime import backends
from lazygrad.runtime.cuda import staging
from lazygrad.runtime.cuda.driver import Driver
from lazygrad.runtime.device import DOWNLOAD_SLOTS

CARD = "cuda:21"  # no other test names it


@pytest.fixture
def card(monkeypatch):
    backends.default_device_name()  # which is remembered, and must not be the simulated card
    monkeypatch.setattr(backends, "_devices", {"cpu": backends.open_device("cpu")})
    monkeypatch.setattr(lazy, "_stored_on_gpus", set())  # or an earlier test's values could be offloaded
    simulated_cuda.install(monkeypatch.setattr, cards=22)
    yield (opened := backends.open_device(CARD))
    opened.synchronize()
    _usable.cache_clear()


class Model:
    """A step lowers a weight by one over its number of columns, whatever the batch, so each loss is known."""

    def __init__(self, width):
        self.weights = [torch.zeros(width, width + n, device=CARD, requires_grad=True) for n in range(3)]
        self.optimizer, self.width, self.total = torch.optim.SGD(self.weights, lr=1), width, 0

    def check_step(self, rows):
        self.optimizer.zero_grad()
        x = torch.tensor(np.ones((rows, self.width), np.float32), device=CARD)
        loss = sum((x @ w).mean() for w in self.weights)
        loss.backward()
        self.optimizer.step()
        assert loss.item() == pytest.approx(-self.total * sum(self.width / w.shape[1] for w in self.weights), 1e-4)
        self.total += 1


def before_first_call(monkeypatch, owner, name, handler):
    """Run `handler` there, as Python may run a signal's."""
    method, waiting = getattr(owner, name), [handler]

    def interrupted(*arguments):
        if waiting:
            waiting.pop()()
        return method(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_signal_handler_may_upload_during_an_upload(card, monkeypatch):
    monkeypatch.setattr(staging, "SEGMENT_BYTES", 1024)
    inner = []
    before_first_call(
        monkeypatch, card.driver, "copy_in", lambda: inner.append(torch.tensor([2.0] * 4000, device=CARD))
    )
    assert torch.tensor([1.0] * 200, device=CARD).tolist() == [1] * 200 and inner[0].tolist() == [2] * 4000


def test_a_signal_handler_may_read_during_a_read(card, monkeypatch):
    one, two = (torch.tensor([n], device=CARD).mul(1).realize() for n in (1.0, 2.0))
    finish = read_later(one)
    before_first_call(monkeypatch, card.driver, "wait", lambda: [read_later(two * 1)() for _ in range(DOWNLOAD_SLOTS)])
    assert finish().tolist() == [1]


def test_an_array_may_be_refilled_at_once(card, monkeypatch):
    monkeypatch.setattr(staging, "SEGMENT_BYTES", 1024)
    array, sent = np.empty(1000, np.float32), []
    for number, size in enumerate([1, 255, 256, 257, 1000, 7] * 4):
        array[:] = np.arange(1000) + number
        sent.append(torch.tensor(array[:size], device=CARD))
    for number, x in enumerate(sent):
        assert_array_equal(x.cpu().numpy(), np.arange(len(x)) + number)


def test_graphs_follow_sizes_and_addresses_while_losses_are_read_early(card):
    model = Model(8)
    for number, rows in enumerate([5, 9, 7, 7, 30, 6, 12, 200, 3, 9, 31, 8]):
        model.check_step(rows)
        if number % 3 == 2:
            card.empty_pool()
    assert card.driver.graph_launches and recorder.thread.tape.is_ahead


def test_graphs_outlive_their_memory_when_another_program_fills_the_card(card):
    model, kept = Model(64), []
    for _ in range(6):
        model.check_step(5)
    card.driver.room = card.pool.reserved_bytes
    for number in range(6):
        kept.append(torch.tensor(np.full(8192, number, np.float32), device=CARD))
        model.check_step(5)
    assert card.pool.offloaded_bytes and card.driver.graph_launches
    assert [set(x.tolist()) for x in kept] == [{number} for number in range(6)]


def test_the_graphs_of_forgotten_plans_are_destroyed_though_nothing_is_compiled(card, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    monkeypatch.setattr(recorder.executor, "plans", cache.PlanCache(None))
    x = torch.tensor(np.ones((4, 4), np.float32), device=CARD)
    for number in range(12):
        for _ in range(3):
            (x @ x @ x if number % 2 else x @ x.T @ x).realize()
    assert card.driver.graph_launches == 12 and len(card.driver.graphs) <= 3


def test_a_thread_may_wait_for_a_download_whose_slot_another_needs(card, monkeypatch):
    x = torch.tensor([1, 2], device=CARD)
    finish = read_later(x)
    others = [read_later(x) for _ in range(DOWNLOAD_SLOTS - 1)]
    other = threading.Thread(target=lambda: others.append(read_later(torch.tensor([3, 4], device=CARD))()))

    def leave_to_other(driver, *error):
        Driver.__exit__(driver, *error)
        if other.ident is None:
            other.start()
            other.join(0.2)  # it may rightly be waiting for this thread

    monkeypatch.setattr(type(card.driver), "__exit__", leave_to_other)
    assert finish().tolist() == [1, 2]
    other.join()
    assert others[-1].tolist() == [3, 4]


@pytest.mark.parametrize("started", [0, 1])
def test_a_failed_launch_never_repeats_an_update(card, started):
    x, other = torch.tensor([1.0, 2.0], device=CARD), torch.tensor(np.eye(40, dtype=np.float32), device=CARD)
    x.mul_(3)
    card.driver.launches_left = started
    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        torch.realize(x, other @ other)
    card.driver.launches_left, card.driver.room = None, card.pool.reserved_bytes
    kept = [torch.tensor(np.full(1600, number, np.float32), device=CARD) for number in range(4)]
    if started:
        with pytest.raises(RuntimeError, match="values were lost"):
            x.tolist()
        x.copy_(torch.tensor([3.0, 6.0], device="cpu"))
    assert x.tolist() == [3, 6]
    assert card.pool.offloaded_bytes and (kept[1].max().item(), other.sum().item()) == (1, 40)
