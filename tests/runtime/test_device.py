"""What every device promises: copies, launches, and their order."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.handwritten import NBYTES, X, affine, apply, launch, read, run_python, words

from lazygrad.runtime.memory import OutOfMemoryError


@pytest.mark.parametrize(
    "array",
    [np.float32([]), np.array(2.5), np.array([True, False, True]), np.arange(6).astype(ml_dtypes.bfloat16)],
    ids=["empty", "scalar", "bool", "bfloat16"],
)
def test_arrays_come_back_unchanged(machine, array):
    result = np.zeros_like(array)
    machine.download(machine.upload(array), result)
    assert result.tobytes() == array.tobytes()


@pytest.mark.parametrize("count, repeats", [(1000, 50), (400_001, 30), (17_000_001, 1)])
def test_an_array_may_change_once_it_is_uploaded(machine, count, repeats):
    array = np.arange(count)
    buffers = []
    for _ in range(repeats):
        buffers.append(machine.upload(array))
        array += 1
    for step, buffer in enumerate(buffers):
        assert np.array_equal(read(machine, buffer), array - repeats + step)


@pytest.mark.parametrize("count", [0, len(X)])
def test_zeros_do_not_show_what_their_block_held(machine, count):
    machine.upload(X[:count] + 1)
    result = np.ones_like(X[:count])
    machine.download(machine.allocate_zeros(result.nbytes), result)
    assert not result.any()


def test_copies_that_would_leave_their_memory_are_refused(machine):
    with pytest.raises(ValueError, match="C-contiguous"):
        machine.upload(X[::2])
    with pytest.raises(ValueError, match="2048 bytes cannot be filled from a buffer of 8"):
        machine.download(machine.allocate(8), X.copy())


def test_words_of_both_sizes_reach_the_kernel(machine):
    [program] = machine.build([affine(machine)])
    assert_array_equal(apply(machine, program, -3, 1 << 40), X * -3 + (1 << 40))


def test_kernels_may_share_a_name(machine):
    first, second = machine.build([affine(machine, 1), affine(machine, 2)])
    assert_array_equal(apply(machine, first), X + 1)
    assert_array_equal(apply(machine, second), X + 2)


def test_a_launch_of_one_block_writes_only_its_own_part(machine):
    [program] = machine.build([affine(machine)])
    out = machine.upload(X)
    machine.prepare([launch(machine, program, (0, 0), (1, 0), count=1)]).run([out, machine.upload(X)], words(1, 9))
    assert read(machine, out).tolist() == [9, *X[1:]]


def test_an_executable_follows_its_buffers_and_words(machine):
    """The runs are queued without a wait, so each must keep the arguments that it was given."""
    [program] = machine.build([affine(machine)])
    offset = NBYTES if machine.alignment else 0
    executable = machine.prepare(
        [
            launch(machine, program, (2, offset), (1, 0), 0, 1),
            launch(machine, program, (2, 0), (2, offset), 0, 1),
            launch(machine, program, (0, 0), (2, 0), 2, 3),
        ]
    )
    arenas = [machine.allocate(2 * NBYTES) for _ in range(2)]
    inputs = [machine.upload(X + i) for i in range(3)]
    outputs = [machine.allocate(NBYTES) for _ in range(12)]
    for step, out in enumerate(outputs):
        executable.run([out, inputs[step // 4], arenas[step // 3 % 2]], words(step // 5 + 1, 1, 2, step // 2))
    for step, out in enumerate(outputs):
        scale = step // 5 + 1
        assert_array_equal(read(machine, out), (((X + step // 4) * scale + 1) * scale + 1) * 2 + step // 2)


def test_an_executable_keeps_no_buffer_and_survives_an_emptied_pool(machine):
    [program] = machine.build([affine(machine)])
    executable = machine.prepare([launch(machine, program, (0, 0), (0, 0))] * 2)
    for step in range(5):
        buffer = machine.upload(X + step)
        references = sys.getrefcount(buffer)
        executable.run([buffer], words(2, 0))
        assert sys.getrefcount(buffer) == references
        assert_array_equal(read(machine, buffer), 4 * (X + step))
        del buffer
        machine.empty_pool()
        assert machine.pool.idle_bytes == 0


def test_an_executable_keeps_its_programs_loaded(machine, monkeypatch):
    monkeypatch.setattr(machine.compiler._programs, "limit", 0)
    executable = machine.prepare([launch(machine, machine.build([affine(machine, 5)])[0], (0, 0), (0, 0))])
    gc.collect()
    machine.build([affine(machine, 6)])
    buffer = machine.upload(X)
    executable.run([buffer], words(1, 0))
    assert_array_equal(read(machine, buffer), X + 5)


def test_a_timed_run_gives_a_span_for_each_launch(machine):
    [program] = machine.build([affine(machine)])
    buffer = machine.upload(X)
    executable, before = machine.prepare([launch(machine, program, (0, 0), (0, 0))] * 2), machine.mark()
    first, second = executable.run_timed([buffer], words(1, 1))()
    assert first.start < first.end <= second.start < second.end
    assert before.seconds_until(machine.mark()) > 0 and before.is_reached()
    assert machine.prepare([]).run_timed([], b"")() == []
    assert_array_equal(read(machine, buffer), X + 2)


@pytest.mark.parametrize("runs, rounds", [(100, 1), (3, 200)], ids=["launching together", "waiting together"])
def test_threads_can_share_an_executable(machine, runs, rounds):
    [program] = machine.build([affine(machine)])
    executable = machine.prepare([launch(machine, program, (0, 0), (0, 0))] * 3)

    def work(shift):
        buffer = machine.upload(X)
        for _ in range(runs):
            executable.run([buffer], words(1, shift))
        return read(machine, buffer)

    for _ in range(rounds if machine.target.capability else 1):  # the crash is in NVIDIA's driver, and rare
        with ThreadPoolExecutor(4) as threads:
            for shift, result in enumerate(threads.map(work, range(8))):
                assert_array_equal(result, X + 3 * runs * shift)


def test_a_device_is_usable_after_it_runs_out_of_memory(machine):
    with pytest.raises(OutOfMemoryError, match=f"{machine.name} is out of memory: tried to allocate 1024.00 TiB"):
        machine.allocate(1 << 50)
    assert_array_equal(read(machine, machine.upload(X)), X)


def test_a_forked_child_works_on_the_cpu_and_says_why_not_elsewhere(device):
    output = run_python(
        f"""
        import os, sys
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import affine, apply
        device = open_device("{device}")
        [program] = device.build([affine(device)])
        apply(device, program)
        if os.fork() == 0:
            try:
                print(apply(device, device.build([affine(device, 7)])[0])[-1])
            except RuntimeError as error:
                print(error)
            sys.exit()
        print(os.wait()[1], apply(device, program)[-1])
        """,
        LAZYGRAD_THREADS="3",
    )
    child, parent = output.splitlines()
    assert child == "262" if device == "cpu" else "was forked after" in child and '"spawn"' in child
    assert parent == "0 255"
