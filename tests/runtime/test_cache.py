"""Building kernels: the table in memory, the disk cache, and compilers' errors."""

import os
import random
import re
import resource
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from capped import limited
from conftest import EVERYWHERE
from numpy.testing import assert_array_equal
from runtime.handwritten import X, affine, apply, run_python, unseen

from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cache import DiskCache, cache_key
from lazygrad.runtime.compiler import CompileError
from lazygrad.runtime.counters import counters
from lazygrad.runtime.launch import Source
from lazygrad.settings import settings


def fetch(device, source):
    """A program from below the table in memory, and whether it came from disk."""
    [(_, program, from_disk)] = device.compiler.fetch([source])
    return program, from_disk


def test_a_kernel_is_compiled_once(machine):
    a, b = unseen(machine, 1), unseen(machine, 2)
    compiled, loaded = counters.kernels_compiled, counters.kernels_loaded
    programs = machine.build([a, b, a]) + machine.build([b])
    assert [apply(machine, program)[0] for program in programs] == [1, 2, 1, 2]
    assert (counters.kernels_compiled - compiled, counters.kernels_loaded - loaded) == (2, 0)


def test_a_second_process_compiles_nothing(device):
    code = f"""
        from lazygrad.runtime.backends import open_device
        from lazygrad.runtime.counters import counters
        from runtime.handwritten import affine, apply
        device = open_device("{device}")
        [program] = device.build([affine(device, 4)])
        print(apply(device, program)[1], counters.kernels_compiled, counters.kernels_loaded)
    """
    assert [run_python(code), run_python(code)] == ["5 1 0", "5 1 1"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[:98:-1]])
def test_a_damaged_entry_is_rebuilt(machine, cache, damage):
    source = affine(machine, 3)
    fetch(machine, source)
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    program, from_disk = fetch(machine, source)
    assert not from_disk
    assert_array_equal(apply(machine, program), X + 3)
    assert fetch(machine, source)[1]


def test_a_folder_that_cannot_be_written_only_costs_time(machine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike a read-only folder, this stops root too
    monkeypatch.setattr(settings, "cache", tmp_path / "file" / "cache")
    assert_array_equal(apply(machine, machine.build([unseen(machine, 3)])[0]), X + 3)


def test_a_compile_error_has_the_log_and_the_source(machine):
    source = affine(machine, "undeclared")
    with pytest.raises(CompileError, match="(?s)affine failed to compile.*undeclared") as caught:
        machine.build([unseen(machine), source])
    assert Path(re.search(r"source is in (.*)", str(caught.value))[1]).read_text() == source.text


def test_a_missing_entry_point_is_a_compile_error(machine):
    with pytest.raises(CompileError, match="Kernel other failed"):
        machine.build([Source("other", affine(machine).text)])


def test_the_folder_is_private(cache):
    cache.mkdir()
    cache.chmod(0o777)
    DiskCache(cache).write("key", b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())] == [0o700, 0o600]


def test_another_users_folder_is_not_trusted(cache, monkeypatch):
    DiskCache(cache).write("key", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert DiskCache(cache).read("key") is None


def test_another_users_entry_is_not_trusted(cache):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    DiskCache(cache).write("key", b"code")
    os.chown(cache / "key", 12345, -1)
    assert DiskCache(cache).read("key") is None


def test_the_least_recently_used_entries_go_first(cache):
    disk, used, keys = DiskCache(cache, limit=10_000), cache_key("used"), [cache_key(str(n)) for n in range(40)]
    disk.write(used, b"code")
    (cache / "notes.txt").touch()
    os.utime(cache / "notes.txt", (0, 0))
    for age, key in enumerate(keys):
        disk.write(key, bytes(1000))
        os.utime(cache / key, (age, age))
        assert disk.read(used) == b"code"
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 10_000
    assert (disk.read(keys[0]), disk.read(keys[-1])) == (None, bytes(1000))
    assert (cache / "notes.txt").exists()


def test_eviction_removes_what_a_killed_writer_left(cache):
    old, new = (cache / f".lazygrad-draft-{name}" for name in ("old", "new"))
    for draft in old, new:
        draft.mkdir(parents=True)
    os.utime(old, (0, 0))
    DiskCache(cache, limit=1000).write(cache_key("large"), bytes(500))
    assert set(cache.iterdir()) == {new, cache / cache_key("large")}


def test_a_full_disk_only_costs_time(cache):
    cpu = open_device("cpu")
    with limited(resource.RLIMIT_FSIZE, 100):
        [program] = cpu.build([unseen(cpu, 3)])
    assert_array_equal(apply(cpu, program), X + 3)
    assert cache.is_dir() and not [path for path in cache.iterdir() if path.stat().st_size <= 100]


PROGRAM = """
    import lazygrad
    x = lazygrad.arange(6.0, device="{device}").view(2, 3)
    ones, total = (x @ x.T + {bias}).softmax(1).sum().round().item(), (x + {bias}).sum().item()
    print(ones, total, lazygrad.stats().kernels_loaded)
"""
WITHOUT_PRIVILEGES = """
    import ctypes, os
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0  # even as root
"""


def test_a_read_only_folder_is_still_read(cache):
    run_python(PROGRAM.format(device="cpu", bias=1))
    entries = set(cache.iterdir())
    cache.chmod(0o500)
    for bias, total, is_loaded in (1, "21.0", True), (2, "27.0", False):
        _, printed, loaded = run_python(WITHOUT_PRIVILEGES + PROGRAM.format(device="cpu", bias=bias)).split()
        assert printed == total and (int(loaded) > 0 or not is_loaded)
    assert set(cache.iterdir()) == entries


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_eight_processes_share_a_cache(device, cache):
    code = PROGRAM.format(device=device, bias=1)
    with ThreadPoolExecutor(8) as threads:
        assert {output.rpartition(" ")[0] for output in threads.map(run_python, [code] * 8)} == {"2.0 21.0"}
    assert all(DiskCache(cache).read(path.name) is not None for path in cache.iterdir())
    assert (
        run_python(code + "    print(lazygrad.stats().kernels_compiled - lazygrad.stats().kernels_loaded)")[-2:]
        == "\n0"
    )


def test_writers_that_evict_each_other_never_give_a_wrong_entry(cache):
    def churn(seed):
        disk, found = DiskCache(cache, limit=20_000), 0
        for n in random.Random(seed).choices(range(40), k=200):
            key, binary = cache_key(str(n)), bytes([n]) * 1000
            found += (entry := disk.read(key)) is not None
            assert entry in (None, binary)
            disk.write(key, binary)
        return found

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(churn, range(8))) > 0
    assert sum(path.stat().st_size for path in cache.iterdir()) < 50_000
