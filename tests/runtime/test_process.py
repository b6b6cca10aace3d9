import os

import pytest
from runtime.handwritten import run_python

from lazygrad.runtime.process import usable_cores


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 4),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "150000 50000\n"}, 3),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000\n"}, 16),
        ("5:memory:/a\n4:cpu,cpuacct:/a\n0::/a", v1("cpu,cpuacct/a", 500000), 5),
        ("4:cpuacct,cpu:/docker/unseen", v1("cpu", 200000), 2),
        ("4:cpu:/", v1("cpu", -1), 16),
        ("4:cpuset:/a\n3:cpu:/", v1("cpu/a", 100000), 16),
        ("0::/", {"cpu.max": "100000 0\n"}, 16),
        ("0::/", {"cpu.max": ""}, 16),
        ("nonsense", {}, 16),
        (None, {}, 16),
    ],
)
def test_cores_keep_to_a_container_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups} if groups else texts).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there are no affinity masks here")
def test_threads_keep_to_the_affinity_mask():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import lazygrad
        total = lazygrad.ones(1 << 20, device="cpu").realize().sum().item()
        print(total, lazygrad.get_num_threads(), len(os.listdir("/proc/self/task")))
    """
    assert run_python(code, LAZYGRAD_THREADS="") == "1048576.0 1 1"
