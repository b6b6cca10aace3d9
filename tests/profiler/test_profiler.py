import gzip
import json
from itertools import pairwise

import pytest
import torch

import lazygrad
from lazygrad import profiler
from lazygrad.engine.watching import watchers
from lazygrad.profiler import profile, record_function
from lazygrad.runtime import activity


def operands(device):
    return lazygrad.realize(lazygrad.randn(64, 96, device=device), lazygrad.randn(40, 96, device=device))


def of_kind(prof, kind):
    return [x for x in prof.events() if x.kind == kind]


def test_kernels_belong_to_the_ranges_of_their_calls(device):
    x, w = operands(device)
    before = x.exp()  # still pending, but no part of the profile
    with profile() as prof, record_function("all"):
        with record_function("product"):
            h = x @ w.T
        y = record_function("rows")(lazygrad.softmax)(h, -1)
        names = [kernel.name for kernel in lazygrad.kernels(y)]
    kernels, totals = of_kind(prof, "kernel"), {x.key: x for x in prof.key_averages()}
    product, rows = (x.device_time_total for x in kernels)
    assert [x.name for x in kernels] == names and product > 0 and rows > 0
    assert [totals[x].device_time_total for x in ("product", "rows", "all")] == pytest.approx(
        [product, rows, product + rows]
    )
    assert prof.key_averages().total_average().self_device_time_total == pytest.approx(product + rows)
    assert (kernels[0].flops, kernels[0].input_shapes) == (2 * 64 * 96 * 40, [[64, 96], [96, 40]])
    assert kernels[0].stack[0].startswith(f"{__file__}:")
    assert y.equal((x @ w.T).softmax(-1)) and before.equal(x.exp())
    assert not watchers and not activity.listeners


def test_it_shows_what_the_compiler_did(tmp_path, monkeypatch):
    monkeypatch.setattr(lazygrad.settings.settings, "cache", tmp_path)
    x = lazygrad.ones(3, 1237, device="cpu").realize()
    with profile() as prof, record_function("loop"):
        for scale in 1.25, 1.25, 2.5, 3.5:
            (x * scale).sin().sum(1).tolist()
    assert [x.name for x in of_kind(prof, "cache_miss")] == ["plan: these calls are new", "plan: a number changed"]
    assert [len(of_kind(prof, kind)) for kind in ("compile", "kernel", "launch", "copy")] == [2, 4, 4, 4]
    [loop] = of_kind(prof, "range")
    assert prof.events().self_cpu_time_total == pytest.approx(loop.cpu_time_total, rel=0.01)
    rows = prof.key_averages().table(sort_by="cpu_time_total", row_limit=2).splitlines()
    assert rows[2].startswith("loop ") and rows[3].startswith(("plan: ", "compile ")) and not rows[4]


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_the_trace_keeps_names_as_text(device, tmp_path, name):
    (x, w), label = operands(device), '"}], <b>\\\n\x1b[2J'
    with profile(profile_memory=True) as prof, record_function(label):
        for _ in range(3):
            (x @ w.T).softmax(-1).realize()
    prof.export_chrome_trace(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    entries = json.loads(gzip.decompress(data) if name.endswith(".gz") else data)["traceEvents"]
    kernels = [x for x in entries if x.get("cat") == "kernel"]
    assert [x["name"] for x in entries if x.get("cat") == "range"] == [label]
    assert [x["args"]["ranges"] for x in kernels] == [[label]] * 6
    assert all(0 < a["dur"] <= b["ts"] - a["ts"] + 1e-6 for a, b in pairwise(kernels))
    assert [entry["args"]["bytes"] > x.nbytes + w.nbytes for entry in entries if entry["ph"] == "C"] == [True] * 3
    assert "\x1b" not in prof.key_averages().table()


@pytest.mark.parametrize(
    "options",
    [
        {"wait": 1, "warmup": 2, "active": 3},
        {"wait": 2, "warmup": 1, "active": 1, "repeat": 2, "skip_first": 3},
        {"wait": 4, "warmup": 1, "active": 2, "repeat": 2, "skip_first": 1, "skip_first_wait": 1},
    ],
)
def test_schedules_are_pytorchs(options):
    ours, theirs = profiler.schedule(**options), torch.profiler.schedule(**options)
    assert [ours(n).name for n in range(30)] == [theirs(n).name for n in range(30)]


@pytest.mark.parametrize("wrap", [lambda f: f, lazygrad.jit])
def test_a_schedule_records_its_active_steps(tmp_path, wrap):
    (x, _), cycles, step = operands("cpu"), [], wrap(lambda x: x.softmax(0))

    def ready(prof):
        cycles.append([x.name for x in of_kind(prof, "range") if x.device_time_total] + [len(of_kind(prof, "kernel"))])
        profiler.tensorboard_trace_handler(tmp_path / "traces")(prof)

    with profile(schedule=profiler.schedule(wait=1, warmup=1, active=2), on_trace_ready=ready) as prof:
        for _ in range(8):
            step(x).realize()
            prof.step()
    assert cycles == [["ProfilerStep#2", "ProfilerStep#3", 2], ["ProfilerStep#6", "ProfilerStep#7", 2]]
    assert len(list(tmp_path.glob("traces/*.pt.trace.json"))) == 2


def test_a_module_runs_though_its_output_is_discarded():
    model, (x, _) = lazygrad.nn.Linear(96, 8, device="cpu"), operands("cpu")
    with profile() as prof:
        with record_function("inference"):
            model(x)
            _ = model(x)
        for _ in range(3):
            output = model(x)
            prof.step()
    assert [x.details.get("ranges") for x in of_kind(prof, "kernel")] == [["inference"]] * 2 + [None] * 3
    launched = lazygrad.stats().kernels_launched
    model(output.new_ones(96))
    assert lazygrad.stats().kernels_launched == launched


def test_dropped_outputs_run_however_the_line_is_spelled():
    model, (x, _) = lazygrad.nn.Linear(96, 8, device="cpu"), operands("cpu")
    with profile() as prof:
        (lambda: model(x))()
        [lazygrad.nn.Sequential(model, lazygrad.nn.Flatten(0))(x)].clear()  # its output is a view
        for _ in range(3):
            output = model(x)
        del output
    assert len(of_kind(prof, "kernel")) == 5


def test_a_profiled_step_runs_the_plans_of_any_other():
    model, (x, _) = lazygrad.nn.Linear(96, 8, device="cpu"), operands("cpu")
    optimizer = lazygrad.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(3):
        step()
    with profile() as prof:
        step()
        prof.step()
    assert len(of_kind(prof, "launch")) == 1 and not of_kind(prof, "cache_miss")


def test_memory_is_that_of_new_results_and_temporaries(device):
    (x, w), place = operands(device), "cpu" if device == "cpu" else "device"
    with profile(profile_memory=True) as prof, record_function("all"):
        y = (x @ w.T).amax(1)
        x.mul_(2)
    usage = {x.name: getattr(x, f"{place}_memory_usage") for x in prof.events()}
    assert usage["all"] == 4 * 64 * 40 + y.nbytes and usage["map_mul"] == 0
    rows = prof.key_averages().table(sort_by=f"self_{place}_memory_usage", time_unit="ms").splitlines()
    assert "matmul" in rows[2] and rows[2].endswith("10.00 KiB") and "us " not in rows[2]


def test_work_on_a_sum_counts_once_for_each_row():
    x, _ = operands("cpu")
    with profile() as prof:
        ((x * x).sum(1) * 3 + 1).realize()
    assert prof.events().total_average().flops == 2 * 64 * 96 + 2 * 64


def test_the_older_interface_and_stacks(tmp_path):
    x, w = operands("cpu")
    with lazygrad.autograd.profiler.profile(enabled=False) as nothing:
        assert nothing is None and not watchers
    with lazygrad.autograd.profiler.profile(use_cuda=True, with_stack=True) as prof:
        prof.add_metadata_json("batch", "64")
        (x @ w.T).realize()
    [kernel] = [x for x in prof.function_events if x.kind == "kernel"]
    assert kernel.device_type is lazygrad.autograd.DeviceType.CPU
    assert kernel.time_range.elapsed_us() == pytest.approx(kernel.device_time)
    assert kernel.name in str(prof) and prof.total_average().flops == kernel.flops
    prof.export_stacks(tmp_path / "stacks", "self_device_time_total")
    assert (tmp_path / "stacks").read_text().endswith(f";{kernel.name} {round(kernel.device_time)}\n")
    prof.export_chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["batch"] == 64


def test_mistakes_are_named():
    with pytest.raises(KeyError), profile() as prof:
        lazygrad.ones(3).exp()
        with pytest.raises(RuntimeError, match="nothing has been recorded yet"):
            prof.key_averages()
        raise KeyError
    assert not watchers and "No kernel ran" in prof.key_averages().table()
    with pytest.raises(ValueError, match="cannot sort by 'speed'"):
        prof.key_averages().table(sort_by="speed")
    with pytest.raises(ValueError, match="activities"):
        profile(activities=["cuda"])
