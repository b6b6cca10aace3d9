"""A second process builds no plan, and behaves as the first."""

import re

import pytest
from oracle import noise

import lazygrad as lg
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.plans import disk, plan
from lazygrad.profiler import ProfilerActivity, profile
from lazygrad.runtime.cache import DiskCache
from lazygrad.settings import settings


@pytest.fixture
def anew(tmp_path, monkeypatch):
    """Calls a function as a new process would, and gives its result and how many plans it built and loaded."""

    def call(function, *args):
        monkeypatch.setattr(recorder, "executor", Executor(lambda: DiskCache(tmp_path / "plans")))
        before = lg.stats()
        result = function(*args)
        loaded = lg.stats().plans_loaded - before.plans_loaded
        return result, lg.stats().plans_built - before.plans_built - loaded, loaded

    return call


def training(device, scale=2.0, rows=(5, 9, 7)):
    w, losses = noise(lg, device, 6, 6, grad=True), []
    for count in rows:
        loss = (noise(lg, device, count, 6) @ w * scale).logsumexp(1).sum()
        (gradient,) = lg.autograd.grad(loss, w)
        losses += lg.cat([loss.view(1), gradient[0]]).tolist()
    return losses


def test_a_second_process_builds_nothing(device, anew, monkeypatch):
    result, built, loaded = anew(training, device)
    assert built > 1 and not loaded
    monkeypatch.setattr(plan, "schedule", None)
    assert anew(training, device) == (result, 0, built)


@pytest.mark.parametrize("change", ["number", "sign of zero", "sizes", "numerics", "compiler"])
def test_a_plan_is_not_loaded_for_other_work(change, anew, monkeypatch):
    anew(training, "cpu", 0.0 if change == "sign of zero" else 2.0)
    if change == "numerics":
        monkeypatch.setattr(settings, "numerics", settings.numerics._replace(deterministic=True))
    if change == "compiler":
        monkeypatch.setattr(disk, "_VERSION", "another")
    arguments = {"number": (3.0,), "sign of zero": (-0.0,), "sizes": (2.0, (4, 11))}.get(change, ())
    _, built, loaded = anew(training, "cpu", *arguments)
    assert built and not loaded


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:50] + b"\0\1" + x[52:]])
def test_a_damaged_plan_is_built_again(damage, anew, tmp_path):
    first = anew(training, "cpu")
    for path in (tmp_path / "plans").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert anew(training, "cpu") == first
    assert anew(training, "cpu")[1] == 0


def test_a_loaded_plan_is_dumped_profiled_and_reported_alike(device, anew, tmp_path, monkeypatch):
    def observed(name):
        monkeypatch.setattr(settings, "dump", tmp_path / name)
        with profile(activities=list(ProfilerActivity)) as recorded, lg.reporting(tmp_path / f"{name}.html"):
            training(device)
            settings.dump = None  # the page measures the device's peaks, once in a process
        kernels = [(x.name, x.flops, x.nbytes, x.stack) for x in recorded.events() if x.kind == "kernel"]
        files = sorted(re.sub(r"^plan\d+", "", x.name) for x in (tmp_path / name).iterdir())
        page = (tmp_path / f"{name}.html").read_text()
        assert kernels and files and all(name in page for name, *_ in kernels)
        return kernels, files

    (first, _, _), (second, built, loaded) = anew(observed, "first"), anew(observed, "second")
    assert second == first and loaded and not built
