import shutil
from types import SimpleNamespace

import pytest
from runtime.handwritten import run_python

cl = pytest.importorskip("pyopencl")
opencl = pytest.importorskip("lazygrad.runtime.opencl.device")


def platform(name, kind, count):
    devices = [SimpleNamespace(name=name, type=kind, available=True, compiler_available=True) for _ in range(count)]
    return SimpleNamespace(name=name, version="1.2", get_devices=lambda: devices)


def test_gpus_come_first_and_a_driver_counts_once(monkeypatch):
    gpus = [platform("gpu", cl.device_type.GPU, 2) for _ in range(2)]
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform("cpu", cl.device_type.CPU, 1), *gpus])
    monkeypatch.setattr(opencl, "guard", SimpleNamespace())
    assert [device.name for device in opencl._list_devices.__wrapped__()] == ["gpu", "gpu", "cpu"]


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
