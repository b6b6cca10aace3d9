import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from runtime.handwritten import NBYTES, affine, launch, run_python, words

cl = pytest.importorskip("pyopencl")
opencl = pytest.importorskip("lazygrad.runtime.opencl.device")


USABLE = {"available": True, "compiler_available": True, "endian_little": True, "profile": "FULL_PROFILE"}
USABLE |= {"version": "OpenCL 3.0 ", "extensions": "", "max_work_group_size": 256, "max_work_item_sizes": [256] * 3}


def platform(name, kind, count, **unusual):
    devices = [SimpleNamespace(name=name, type=kind, **USABLE | unusual) for _ in range(count)]
    return SimpleNamespace(name=name, version="1.2", get_devices=lambda: devices)


def test_gpus_come_first_and_a_driver_counts_once(monkeypatch):
    gpus = [platform("gpu", cl.device_type.GPU, 2) for _ in range(2)]
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform("cpu", cl.device_type.CPU, 1), *gpus])
    monkeypatch.setattr(opencl, "guard", SimpleNamespace())
    assert [device.name for device in opencl._list_devices.__wrapped__()] == ["gpu", "gpu", "cpu"]


def test_devices_that_could_run_no_kernel_are_left_out(monkeypatch):
    lacks = {"version": "OpenCL 1.1 Mesa", "profile": "EMBEDDED_PROFILE", "endian_little": 0, "max_work_group_size": 16}
    platforms = [platform(name, cl.device_type.GPU, 1, **{name: value}) for name, value in lacks.items()]
    platforms.append(platform("good", cl.device_type.GPU, 1, profile="EMBEDDED_PROFILE", extensions="cles_khr_int64"))
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(opencl, "guard", SimpleNamespace())
    assert [device.name for device in opencl._list_devices.__wrapped__()] == ["good"]


@pytest.mark.parametrize("machine", ["opencl"], indirect=True)
def test_a_refused_launch_names_its_kernel(machine):
    [program] = machine.build([affine(machine)])
    too_wide = replace(launch(machine, program, (0, 0), (0, 0)), threads=2 * machine.target.max_threads)
    with pytest.raises(RuntimeError, match="refused affine in work-groups of"):
        machine.prepare([too_wide]).run([machine.allocate(NBYTES)], words(1, 0))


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
