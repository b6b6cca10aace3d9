import functools
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from runtime.handwritten import NBYTES, affine, launch, run_python, words

from lazygrad.runtime import backends
from lazygrad.runtime.compiler import compile_error
from lazygrad.settings import settings

cl = pytest.importorskip("pyopencl")
opencl = pytest.importorskip("lazygrad.runtime.opencl.device")
discovery = pytest.importorskip("lazygrad.runtime.opencl.discovery")

GPU, CPU = cl.device_type.GPU, cl.device_type.CPU
USABLE = {"available": True, "compiler_available": True, "endian_little": True, "profile": "FULL_PROFILE"}
USABLE |= {"version": "OpenCL 3.0 ", "extensions": "", "max_work_group_size": 256, "max_work_item_sizes": [256] * 3}
USABLE |= {"single_fp_config": 0xBF, "driver_version": "1", "builds": True}


def platform(name, kind, count=1, **unusual):
    made = SimpleNamespace(name=name, version="OpenCL 3.0 PoCL" if kind == CPU else "OpenCL 3.0")
    made.get_devices = lambda: [SimpleNamespace(name=name, type=kind, platform=made, **USABLE | unusual)] * count
    return made


@pytest.fixture
def start(monkeypatch):
    """Starts afresh on a machine with some platforms. It gives a list that gets the devices that try a kernel."""

    def start(*platforms):
        def compile(device, source):
            tried.append(device.name)
            if not device.builds:
                raise compile_error(source, ".cl", "clBuildProgram failed\nerror: unknown target CPU 'generic'\nfailed")

        tried, survey = [], functools.cache(discovery.survey.__wrapped__)
        compiler = lambda context, device: SimpleNamespace(compile=functools.partial(compile, device))  # noqa: E731
        monkeypatch.setattr(discovery, "OpenCLCompiler", compiler)
        monkeypatch.setattr(discovery, "_listed", functools.cache(discovery._listed.__wrapped__))
        monkeypatch.setattr(opencl, "survey", survey)
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        return tried

    monkeypatch.setattr(cl, "Context", lambda devices: None)
    monkeypatch.setattr(discovery, "guard", SimpleNamespace(check=lambda: None))
    monkeypatch.setattr(backends, "GPU_TYPES", ("opencl",))  # as if there were no CUDA
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(settings, "backend", None)
    return start


def usable():
    return [device.name for device in opencl._usable()]


def test_gpus_come_first_and_a_driver_counts_once(start):
    start(platform("cpu", CPU), platform("gpu", GPU, 2), platform("gpu", GPU, 2))
    assert usable() == ["gpu", "gpu", "cpu"]


def test_devices_that_could_run_no_kernel_are_left_out(start):
    lacks = {"version": "OpenCL 1.1 Mesa", "profile": "EMBEDDED_PROFILE", "endian_little": 0, "max_work_group_size": 16}
    lacks |= {"single_fp_config": cl.device_fp_config.ROUND_TO_ZERO, "builds": False}
    platforms = [platform(name, GPU, **{name: value}) for name, value in lacks.items()]
    start(*platforms, platform("good", GPU, profile="EMBEDDED_PROFILE", extensions="cles_khr_int64"))
    assert usable() == ["good"]
    assert [problem.reason.split()[3] for problem in backends.problems("opencl")] == list(lacks)


def test_a_driver_is_tried_once_and_again_on_another_cpu(start):
    for version, expected in ("znver3", ["cpu"]), ("znver3", []), ("generic", ["cpu"]):
        tried = start(platform("cpu", CPU, version=f"OpenCL 3.0 {version}"))
        assert usable() == ["cpu"] and tried == expected


def test_the_choice_of_a_default_tries_no_cpu(start):
    tried = start(platform("cpu", CPU, builds=False))
    assert backends._first_choice() == "cpu" and not tried
    with pytest.raises(RuntimeError, match=r"cannot build a kernel \(error: unknown target CPU 'generic'\).*pocl-cpu"):
        backends._find("opencl", "It was asked for")


def test_a_gpu_that_builds_nothing_is_passed_over_with_one_warning(start):
    start(platform("gpu", GPU, builds=False))
    with pytest.warns(UserWarning, match="cannot use: the OpenCL device gpu .* Update its driver") as warned:
        assert [backends._first_choice() for _ in range(2)] == ["cpu", "cpu"]
    assert len(warned) == 1


@pytest.mark.parametrize("machine", ["opencl"], indirect=True)
def test_a_real_driver_that_builds_nothing_is_reported(machine, tmp_path):
    if "PoCL" not in opencl._usable()[0].platform.version:
        pytest.skip("only PoCL can be told to fail")
    broken = os.environ | {"POCL_EXTRA_BUILD_FLAGS": "-D__kernel=nonsense", "LAZYGRAD_CACHE": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-m", "lazygrad", "devices"], env=broken, text=True)
    assert "cannot build a kernel" in shown and "OCL_ICD_VENDORS" in shown
    assert f"opencl:0  {machine.description}" not in shown
    assert not list(tmp_path.rglob("*.cl"))


@pytest.mark.parametrize("machine", ["opencl"], indirect=True)
def test_a_refused_launch_names_its_kernel(machine):
    [program] = machine.build([affine(machine)])
    too_wide = replace(launch(machine, program, (0, 0), (0, 0)), threads=2 * machine.target.max_threads)
    with pytest.raises(RuntimeError, match="refused affine in work-groups of"):
        machine.prepare([too_wide]).run([machine.allocate(NBYTES)], words(1, 0))


@pytest.mark.parametrize("machine", ["opencl"], indirect=True)
def test_an_input_that_was_overwritten_before_a_refused_launch_is_lost(machine):
    [program] = machine.build([affine(machine)])
    in_place, x = launch(machine, program, (0, 0), (0, 0)), machine.allocate(NBYTES)
    with pytest.raises(RuntimeError, match="refused affine"):
        machine.prepare([in_place, replace(in_place, threads=2 * machine.target.max_threads)]).run([x], words(1, 0))
    with pytest.raises(RuntimeError, match="values were lost"):
        machine.prepare([in_place]).run([x], words(1, 0))


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_launches_are_clean_under_oclgrind(tmp_path):
    code = """
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import NBYTES, X, affine, launch, read, words
        device = open_device("opencl")
        [program] = device.build([affine(device)])
        out, arena = device.upload(X), device.allocate(NBYTES)
        launches = [launch(device, program, (1, 0), (0, 0)), launch(device, program, (0, 0), (1, 0))]
        device.prepare(launches).run([out, arena], words(2, 1))
        print(device.description, read(device, out)[10])
    """
    log = tmp_path / "log"
    assert run_python(code, ["oclgrind", "--data-races", "--log", str(log)]) == "Oclgrind Simulator 43"
    assert log.read_text() == ""
