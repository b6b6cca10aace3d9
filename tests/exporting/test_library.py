"""The exported files as a C programmer meets them: the header, the linker, error codes and threads."""

import ctypes
import platform
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import EVERYWHERE
from exporting.linking import CODES, STRICT, assert_same, build, exported

import lazygrad as torch
from lazygrad import nn
from lazygrad.exporting import cpus, library
from lazygrad.runtime.llvm.host import host_target

TWO_MODELS = r"""
#include <stdio.h>
#include "twice.h"
#include "twice.h"
#include "Plus_1.h"

int main(int count, char **paths) {
    twice_handle *twice;
    Plus_1_handle *plus;
    float x[TWICE_IN_X_SIZE] = {1, 2, 3}, y[TWICE_OUT_DIM0], z[PLUS_1_OUT_SIZE];
    int code = count != 3 ? -1 : twice_load(paths[1], &twice);
    if (code != TWICE_OK) return puts(twice_message(code)) < 0;
    if (Plus_1_load(paths[2], &plus) || twice_run(twice, x, y) || Plus_1_run(plus, y, z)) return 1;
    printf("%d %d %d\n", (int) z[0], (int) z[1], (int) z[2]);
    twice_free(twice);
    Plus_1_free(plus);
    Plus_1_free(NULL);
    return 0;
}
"""


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return exported(nn.Linear(3, 3), torch.ones(3), tmp_path_factory.mktemp("linear"))


def two_models(folder, compiler=("cc", "-std=c99"), **options):
    """A program, and its arguments. The kernels of its models have one name."""
    two, one = torch.tensor([[2.0, 2, 2], [1, 1, 1]]).clone().unbind()
    torch.export(lambda x: x * two + 0, torch.ones(3), folder, name="twice", **options)
    torch.export(lambda x: x * one + 1, torch.ones(3), folder, name="Plus_1", **options)
    (folder / "main.c").write_text(TWO_MODELS)
    objects = folder / "twice.o", folder / "Plus_1.o"
    build(*compiler, *STRICT, folder / "main.c", "-x", "none", *objects, "-lm", "-o", folder / "main")
    return folder / "main", folder / "twice.weights", folder / "Plus_1.weights"


def output(*line):
    return subprocess.check_output(line, text=True).strip()


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-std=c++11", "-xc++"), ("clang", "-std=c99")])
def test_two_models_in_one_program(compiler, tmp_path):
    program, twice, plus = two_models(tmp_path, compiler)
    assert output(program, twice, plus) == "3 5 7"
    assert output(program, plus, twice) == "the weights are those of another model"
    assert output(program) == "there is no such code"


def test_names_stay_text(tmp_path):
    keys = ["*/ #error /*", 'a"\\\n??/', "class", "Class", "é", "", "$name", 7, "7"]
    torch.export(lambda int, linux: dict.fromkeys(keys, int), (torch.ones(()), torch.ones(0)), tmp_path)
    for compiler in ("cc", "-std=c99", "-xc"), ("c++", "-std=gnu++17", "-xc++"):
        build(*compiler, *STRICT, "-fsyntax-only", tmp_path / "model.h")
    header = (tmp_path / "model.h").read_text()
    assert header.count("float *out") == len(keys) and "#error" not in header and "*in_int," in header


def changed(data, place):
    return data[:place] + bytes([data[place] ^ 0x80]) + data[place + 1 :]


@pytest.mark.parametrize(
    "spoil, code",
    [
        (lambda data: data, "OK"),
        (lambda data: b"", "ERROR_FORMAT"),
        (lambda data: data[:7], "ERROR_FORMAT"),
        (lambda data: changed(data, 0), "ERROR_FORMAT"),
        (lambda data: changed(data, 8), "ERROR_VERSION"),
        (lambda data: changed(data, 16), "ERROR_MISMATCH"),
        (lambda data: data[:20], "ERROR_DAMAGED"),
        (lambda data: data[:-1], "ERROR_DAMAGED"),
        (lambda data: data + b"\0", "ERROR_DAMAGED"),
        (lambda data: changed(data, 71), "ERROR_DAMAGED"),
        (lambda data: changed(changed(data, 71), 79), "ERROR_DAMAGED"),
        (lambda data: data[:64] + data[128:192] + data[64:128] + data[192:], "ERROR_DAMAGED"),
    ],
)
def test_spoilt_weights_are_refused(linear, spoil, code, tmp_path):
    data = spoil(linear.weights.read_bytes())
    (tmp_path / "file").write_bytes(data)
    for source in data, tmp_path / "file":
        found, handle = linear.load(source)
        assert (found, bool(handle)) == (CODES[code], code == "OK")
        linear.library.model_free(handle)


def test_a_file_that_cannot_be_read(linear, tmp_path):
    assert linear.load(tmp_path / "absent")[0] == linear.load(tmp_path)[0] == CODES["ERROR_FILE"]


def test_null_and_overlapping_pointers_are_refused(linear):
    memory, c = np.arange(6, dtype=np.float32), linear.library
    pairs = (None, memory), (memory, None), (memory, memory), (memory, memory[2:]), (memory[2:], memory)
    codes = [linear.run(*pair) for pair in pairs]
    codes += [c.model_run(None, *(ctypes.c_void_p(x.ctypes.data) for x in (memory, memory[3:])))]
    codes += [c.model_load(bytes(linear.weights), None), c.model_load(None, (ctypes.c_void_p * 1)())]
    assert set(codes) == {CODES["ERROR_ARGUMENT"]} and memory.tolist() == list(range(6))
    assert linear.run(memory, memory[3:]) == linear.run(memory[3:], memory) == CODES["OK"]


def test_a_workspace_that_cannot_be_had(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SCRATCH_BYTES", 1 << 58)
    exported(torch.neg, torch.ones(3), tmp_path)(torch.ones(3), expect="ERROR_MEMORY")


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_threads_share_a_handle_and_each_run_has_threads_of_its_own(tmp_path):
    model, given = nn.Sequential(nn.Linear(200, 300), nn.Softmax(1), nn.Linear(300, 200)), torch.randn(4, 250, 200) * 9
    linked, wanted = exported(model, given[0], tmp_path, threads=3), [model(x).realize() for x in given]
    assert "3 threads" in linked.header
    inputs, outputs = given.numpy(), np.zeros((40, 250, 200), np.float32)
    with ThreadPoolExecutor(4) as callers:
        assert not any(callers.map(lambda n: linked.run(inputs[n % 4], outputs[n]), range(40)))
    assert_same(outputs, wanted * 10)


def test_one_thread_needs_no_pthreads(linear):
    assert b"pthread" not in linear.weights.with_suffix(".o").read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this is no x86-64 CPU")
@pytest.mark.parametrize("cpu", ["sse2", "avx2", "avx512", "avx512bf16"])
def test_loading_tells_whether_this_cpu_will_do(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("lazygrad.settings.settings.test_cpu", None)
    will_do = cpus.choose(cpu, 1).target.features <= host_target.__wrapped__().features
    assert output(*two_models(tmp_path, cpu=cpu)).startswith("3 5 7" if will_do else "this CPU lacks")


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="it needs qemu-x86_64")
@pytest.mark.parametrize("cpu, emulated", [("avx2", "core2duo"), ("avx2", "max,-fma"), ("avx512", "max")])
def test_an_older_cpu_gets_an_error_code(cpu, emulated, tmp_path):
    assert output("qemu-x86_64", "-cpu", emulated, *two_models(tmp_path, cpu=cpu)).startswith("this CPU lacks")


def test_an_object_for_arm(tmp_path):
    torch.export(nn.Linear(3, 3), torch.ones(3), tmp_path, cpu="neon")
    assert struct.unpack_from("<4s14xH", (tmp_path / "model.o").read_bytes()) == (b"\x7fELF", 183)
