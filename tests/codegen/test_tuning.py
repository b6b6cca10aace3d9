"""Tuning by measurement, under a clock that lets a chosen candidate win."""

import pytest
import torch
from codegen.accuracy import check_error, with_gradients
from oracle import noise

import lazygrad as lg
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.plans import disk, tuner
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cache import DiskCache
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.schedule.tuning import candidates, tiling
from lazygrad.settings import Settings, settings
from lazygrad.utils.checkpoint import checkpoint

MEASURE = tuner.Tuner.measure


class Clock:
    """Stands for the measuring. `ranks` has the winner for each subject, and `contests` what it was asked."""

    def __init__(self, monkeypatch, folder):
        self.monkeypatch, self.folder, self.ranks, self.contests, self.runs = monkeypatch, folder, {}, [], False
        self.restarts = 0
        monkeypatch.setattr(tuner.Tuner, "measure", lambda *args: self.measure(*args))
        self.restart()

    def measure(self, judge, contest):
        self.contests.append(contest)
        count = len(MEASURE(judge, contest) if self.runs else contest.candidates)
        winner = self.ranks.get(contest.subject.split()[0], 0) % count
        return [1.0 if n == winner else 2.0 for n in range(count)]

    def restart(self, keep_disk=False, **ranks):
        """Go on as a new process would."""
        self.restarts += not keep_disk
        self.ranks, self.contests = ranks, []
        cache = DiskCache(self.folder / str(self.restarts))
        self.monkeypatch.setattr(recorder, "executor", Executor(lambda: cache))

    def each_candidate(self, subject):
        """Restarts once for each rank that the contests of the block's run offer."""
        rank, count = 0, 1
        while rank < count:
            self.restart(**{subject: rank})
            yield
            count = max(len(x.candidates) for x in self.contests if x.subject.startswith(subject))
            rank += 1
        assert count > 1


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "numerics", settings.numerics._replace(autotune=True))
    monkeypatch.setattr(candidates, "MIN_FLOPS", 1 << 12)
    return Clock(monkeypatch, tmp_path)


@pytest.fixture
def plans(monkeypatch):
    """The plans that have been bound, oldest first."""
    found, find = [], type(recorder.executor.plans).find

    def finding(*args):
        found.append((bound := find(*args)).plan)
        return bound

    monkeypatch.setattr(type(recorder.executor.plans), "find", finding)
    return found


def product(device="cpu", m=150, n=200, k=72, dtype="float32"):
    a, b = lg.realize(noise(lg, device, m, k, dtype=dtype), noise(lg, device, k, n, seed=1, dtype=dtype))
    return (a @ b).tolist()


def needs_large_sizes(device):
    """A real GPU is given enough tiles for several waves. Elsewhere that would only take long."""
    return open_device(device).target.has_mma


def layer(m, n, k):
    return lambda T, make: T.addmm(make(n, seed=2), make(m, k), make(n, k, seed=1).T).relu()


def gradients(m, n, k):
    """On Hopper, the product for the weight's gradient also sums the bias's."""

    def program(T, make):
        x, w, bias = make(m, k), make(n, k, seed=1, grad=True), make(n, seed=2, grad=True)
        return with_gradients(T, make, T.nn.functional.linear(x, w, bias), w, bias)[1:]

    return program


def convolution(m, n, k):
    images = 3 if m < 1000 else 37  # a large GPU has only one tile for so few
    return lambda T, make: T.nn.functional.conv2d(make(images, 24, 19, 21), make(72, 24, 3, 3, seed=1), None, 2, 1)


PROGRAMS = {
    "layer": layer,
    "gradients": gradients,
    "transposed": lambda m, n, k: lambda T, make: make(k, m).T @ make(k, n, seed=1),
    "convolution": convolution,
}
CASES = [("layer", "float32"), ("transposed", "bfloat16"), ("convolution", "float32"), ("layer", "bfloat16")]


@pytest.mark.parametrize("name, dtype", [*CASES, ("convolution", "bfloat16"), ("gradients", "bfloat16")])
def test_every_candidate_tile_is_right_on_ragged_sizes(device, gpu_schedules, each_path, clock, name, dtype):
    if not needs_large_sizes(device) and (name, dtype) not in CASES[: 3 if device == "cpu" else 1]:
        pytest.skip("only a GPU with tensor cores has other candidates for this")
    sizes = (1016, 1096, 424) if needs_large_sizes(device) else (211, 403, 411 if device == "cpu" else 83)
    for _ in clock.each_candidate("tiles"):
        check_error(PROGRAMS[name](*sizes), device, dtype)


def test_every_candidate_split_is_right(device, gpu_schedules, clock):
    if device == "cpu":
        pytest.skip("a CPU's splits are not measured")

    def program(T, device):
        """Sums of small whole numbers are exact in any order."""
        dtype = T.bfloat16 if has_tensor_cores else T.float32
        return layer(72, 40, 2120)(T, lambda *shape, seed=0: whole(T, device, shape, seed, dtype)).tolist()

    def whole(T, device, shape, seed, dtype):
        x = noise(T, device, *shape, seed=seed).sign().to(dtype)
        return x.realize() if T is lg else x

    has_tensor_cores = needs_large_sizes(device)
    for _ in clock.each_candidate("parts"):
        assert program(lg, device) == program(torch, "cpu")


def test_the_tiles_differ_in_source_and_not_in_bits(device, gpu_schedules, clock, plans):
    results, sources = [], set()
    for _ in clock.each_candidate("tiles"):
        results.append(product(device, 211, 403, 411 if device == "cpu" else 83))
        sources.add(plans[-1].record.kernels)
    assert len(sources) == len(results) and all(x == results[0] for x in results)


def test_candidates_run_on_scratch_memory(device, gpu_schedules, clock, monkeypatch):
    """The product overwrites its input, reads indices, and has a size and a number that change."""
    clock.runs = True
    monkeypatch.setattr(tiling, "MEASURED_TILES", 2)

    def program(T, device):
        w, table, results = noise(T, device, 56, 200), noise(T, device, 7, 200, seed=2), []
        for rows, scale in (100, 0.5), (130, 0.25):
            total, x = noise(T, device, rows, 200, seed=3).clone(), noise(T, device, rows, 56, seed=1)
            total += x @ w * scale + table[T.tensor([n % 7 for n in range(rows)], device=device)]
            results.append(torch.tensor(total.tolist()))
        return results

    torch.testing.assert_close(program(lg, device), program(torch, "cpu"), rtol=1e-4, atol=1e-4)
    assert len(clock.contests) == 2


def test_a_second_process_times_nothing(clock, plans, monkeypatch):
    clock.restart(tiles=1)
    product()
    first = plans[-1].record.kernels
    assert len(clock.contests) == 1
    for has_plans in True, False:
        if not has_plans:
            monkeypatch.setattr(disk.Entry, "read", lambda self: None)
        clock.restart(keep_disk=True)
        product()
        assert not clock.contests and plans[-1].record.kernels == first


def test_a_plan_is_compiled_again_with_its_own_winners(clock, plans):
    clock.restart(tiles=1)
    product()
    for name, _ in plans[-1].record.winners:
        (clock.folder / str(clock.restarts) / name).unlink()
    clock.restart(keep_disk=True, tiles=0)
    product()
    assert [x.source for x in plans[-1].kernels] == [x.text for x in plans[-1].record.kernels]
    assert not clock.contests


def test_another_card_is_measured_anew(clock, monkeypatch):
    product()
    monkeypatch.setattr(open_device("cpu"), "description", "another")
    clock.restart(keep_disk=True)
    product()
    assert len(clock.contests) == 1


@pytest.mark.parametrize("switch", [{"autotune": False}, {"deterministic": True}], ids=lambda x: next(iter(x)))
def test_the_cost_model_decides_whatever_the_cache_holds(clock, plans, monkeypatch, switch):
    product()
    usual = plans[-1].record.kernels
    clock.restart(tiles=1)
    product()
    assert plans[-1].record.kernels != usual
    monkeypatch.setattr(settings, "numerics", settings.numerics._replace(**switch))
    clock.restart(keep_disk=True, tiles=1)
    product()
    assert not clock.contests and plans[-1].record.kernels == usual


def test_a_recomputation_keeps_the_split_of_its_first_run(device, gpu_schedules, clock):
    if device == "cpu":
        pytest.skip("a CPU's splits are not measured")
    x, w = noise(lg, device, 24, 2120, grad=True), noise(lg, device, 2120, 40, seed=1)
    clock.restart(parts=1)
    y = checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False).realize()
    y.sum().backward()
    x.grad.realize()
    assert sum(x.subject.startswith("parts") for x in clock.contests) == 1


def test_a_plan_runs_untuned_if_the_scratch_memory_does_not_fit(clock, monkeypatch):
    def full(*args):
        raise OutOfMemoryError("full")

    expected = product()
    clock.restart()
    clock.runs = True
    monkeypatch.setattr(tuner.Tuner, "_empty", full)
    assert product() == expected and len(clock.contests) == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_the_modes_of_compile(mode):
    lg.compile(abs, mode=mode, disable=True)
    assert not settings.numerics.autotune
    lg.compile(mode=mode)(abs)
    assert settings.numerics.autotune == ("autotune" in str(mode))


def test_the_variable():
    assert Settings.read({"LAZYGRAD_TUNE": "1"}).numerics.is_tuned
    assert not Settings.read({"LAZYGRAD_TUNE": "0"}).numerics.is_tuned


def test_the_mode_of_a_modules_compile():
    lg.nn.ReLU().compile(mode="max-autotune")
    assert settings.numerics.is_tuned
