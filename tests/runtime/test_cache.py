"""Building kernels: the table in memory, the disk cache, and compilers' errors."""

import os
import re
import stat
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from runtime.handwritten import X, affine, apply, run_python, unseen

from lazygrad.runtime.cache import DiskCache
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


def test_the_least_recently_used_entries_go_first(cache):
    disk = DiskCache(cache, limit=10_000)
    disk.write("used", b"code")
    for age in range(40):
        disk.write(f"entry{age}", bytes(1000))
        os.utime(cache / f"entry{age}", (age, age))
        assert disk.read("used") == b"code"
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 10_000
    assert (disk.read("entry0"), disk.read("entry39")) == (None, bytes(1000))
