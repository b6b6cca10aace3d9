"""The `lazygrad` command, and its subcommands that run none of the user's code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lazygrad
from lazygrad.runtime import backends
from lazygrad.runtime.cache import cache_key, disk_cache
from lazygrad.runtime.compiler import compile_error
from lazygrad.runtime.cuda import device as cuda_device
from lazygrad.runtime.device import UnavailableError
from lazygrad.runtime.launch import Source
from lazygrad.settings import settings
from lazygrad.tools import demo
from lazygrad.tools.command import main

ROOT = Path(__file__).parents[2]


def command(*arguments, stdout=subprocess.PIPE, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
    line = [sys.executable, "-m", "lazygrad", *arguments]
    return subprocess.run(line, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache", tmp_path)
    return disk_cache()


@pytest.fixture
def choose(monkeypatch):
    """Sets LAZYGRAD_BACKEND, on a machine with no GPU driver and no pyopencl."""

    def refuse():
        raise UnavailableError("no NVIDIA driver was found", "Install one.")

    monkeypatch.setattr(cuda_device, "list_cards", refuse)
    monkeypatch.setitem(sys.modules, "lazygrad.runtime.opencl.device", None)
    backends.default_device_name.cache_clear()
    yield lambda backend: monkeypatch.setattr(settings, "backend", backend)
    backends.default_device_name.cache_clear()


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lazygrad {lazygrad.__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["train"], ["cache", "purge"], ["devices", "--all"], ["demo", "7"]])
def test_a_bad_command_line_gets_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("--help`.") and (arguments or ["COMMAND"])[-1] in line


def test_a_bad_setting_gets_one_line():
    result = command("devices", LAZYGRAD_THREADS="many")
    assert result.returncode == 1
    assert result.stderr == "lazygrad: LAZYGRAD_THREADS=many, but it must be a whole number, 1 or more.\n"


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        result = command("cache", stdout=pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize(
    "backend, choice",
    [
        (None, "cpu, the first there is"),
        ("LLVM", "cpu, as LAZYGRAD_BACKEND=LLVM asks"),
        ("cuda", "none. LAZYGRAD_BACKEND=cuda, but no NVIDIA driver was found. Install one. Available: llvm."),
        ("metal", "none. LAZYGRAD_BACKEND=metal, but there is no such backend"),
    ],
)
def test_devices_says_what_was_found_chosen_and_missed(backend, choice, choose, capsys):
    choose(backend)
    main(["devices"])
    shown = capsys.readouterr().out
    assert "cuda\n  Not available: no NVIDIA driver was found.\n  Install one.\n" in shown
    assert re.search(r"opencl\n  Not available: .*\n  Install it with: pip install 'pyopencl", shown)
    assert re.search(r"llvm\n  cpu .* threads?, \d+-bit vectors", shown)
    assert f"Default device: {choice}" in shown


def test_devices_lists_each_device(device, capsys):
    main(["devices"])
    opened = backends.open_device(device)
    assert f"  {opened.name:<9} {opened.description}, " in capsys.readouterr().out


def test_devices_survives_a_wrong_binding(choose, monkeypatch, capsys):
    choose(None)
    monkeypatch.setattr(settings, "cuda_binding", "cupy")
    main(["devices"])
    shown = capsys.readouterr().out
    assert "Not available: LAZYGRAD_CUDA_BINDING=cupy" in shown and "llvm\n  cpu " in shown


def test_an_absent_cache_is_empty_and_is_not_made(cache, capsys):
    main(["cache"])
    main(["cache", "clear"])
    assert capsys.readouterr().out.count("0 bytes in 0 entries") == 2
    assert not cache.folder.exists()


def test_clearing_removes_our_files_and_no_others(cache, tmp_path, capsys):
    cache.write(cache_key("a kernel"), bytes(2016))
    compile_error(Source("map_add", "x" * 1024), ".ll", "refused")
    folder = cache.folder / cache_key("a folder")
    folder.mkdir()
    others = [tmp_path / "notes.txt", tmp_path / cache_key("outside"), cache.folder / "mine.cu", folder / "inner"]
    for path in others:
        path.write_text("kept")
    link = cache.folder / cache_key("a link")
    link.symlink_to(others[0])
    main(["cache"])
    assert f"Folder: {cache.folder}\nSize:   3.00 KiB in 2 entries" in capsys.readouterr().out
    main(["cache", "clear"])
    assert capsys.readouterr().out.startswith("Removed 3.00 KiB in 2 entries")
    assert set(cache.folder.iterdir()) == {others[2], folder, link}
    assert {path.read_text() for path in others} == {"kept"}


def test_a_cache_that_is_no_folder_gets_one_line(cache):
    cache.folder.write_text("a file")
    with pytest.raises(SystemExit, match="lazygrad cache: .*Not a directory"):
        main(["cache", "clear"])


def test_the_demo_learns(device, capsys, monkeypatch):
    monkeypatch.setattr(demo, "default_device_name", lambda: device)
    with lazygrad.device(device):
        main(["demo"])
    shown = capsys.readouterr().out
    assert float(re.search(r"\n +0 +[\d.]+ +([\d.]+)%", shown)[1]) < 30
    assert float(shown.rpartition("test accuracy: ")[2]) > 0.97


def test_the_demo_says_why_its_backend_cannot_start(choose):
    choose("cuda")
    with pytest.raises(SystemExit, match="^lazygrad demo: LAZYGRAD_BACKEND=cuda, but no NVIDIA driver[^\n]*$"):
        main(["demo"])
