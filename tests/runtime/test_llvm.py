import math
import os

import numpy as np
import pytest
from runtime.handwritten import run_python

from lazygrad.runtime.backends import open_device
from lazygrad.runtime.compiler import CompileError
from lazygrad.runtime.launch import Launch, Pointer, Source

ERFC = """
declare float @erfcf(float)
define void @special(ptr %arguments, i64 %block, ptr %scratch) {
  %at = load ptr, ptr %arguments
  %x = load float, ptr %at
  %y = call float @erfcf(float %x)
  store float %y, ptr %at
  ret void
}
"""


def test_kernels_can_call_libm():
    cpu = open_device("cpu")
    value = np.float32([0.5])
    buffer = cpu.upload(value)
    [program] = cpu.build([Source("special", ERFC)])
    cpu.prepare([Launch(program, 1, 1, 0, (Pointer(0, 0, 4),))]).run([buffer], b"")
    cpu.download(buffer, value)
    assert value[0] == pytest.approx(math.erfc(0.5))


def test_a_symbol_that_does_not_resolve_is_a_compile_error():
    with pytest.raises(CompileError, match="symbols"):
        open_device("cpu").build([Source("special", ERFC.replace("erfcf", "no_such_function"))])


def test_buffers_are_aligned():
    buffers = [open_device("cpu").allocate(nbytes) for nbytes in (0, 1, 300, 5000, 3 << 20)]
    assert [buffer.handle % 64 for buffer in buffers] == [0] * 5


@pytest.mark.parametrize("threads", [1, 2, 17])
def test_each_block_runs_once_whether_workers_spin_or_sleep(threads):
    code = """
        import time
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import X, affine, launch, read, words
        cpu = open_device("cpu")
        [program] = cpu.build([affine(cpu)])
        counts = [256, 2, 1, 3, 100] * 100
        executable = cpu.prepare([launch(cpu, program, (0, 0), (0, 0), count=count) for count in counts])
        buffer = cpu.upload(0 * X)
        for step in range(100):
            executable.run([buffer], words(1, 1))
            time.sleep(0.02 * (step % 10 == 0))
        print(cpu.target.cores, (read(cpu, buffer) == 100 * sum(X < count for count in counts)).all())
    """
    assert run_python(code, LAZYGRAD_THREADS=str(threads)) == f"{threads} True"


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
def test_a_forked_child_starts_its_own_workers():
    code = """
        import os
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import affine, apply
        cpu = open_device("cpu")
        [program] = cpu.build([affine(cpu)])
        apply(cpu, program)
        if os.fork() == 0:
            apply(cpu, program)
            print(len(os.listdir("/proc/self/task")))
        else:
            os.wait()
    """
    assert run_python(code, LAZYGRAD_THREADS="3") == "3"


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are watched in /proc")
def test_idle_workers_go_to_sleep():
    code = """
        import os, pathlib, time
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import affine, apply
        cpu = open_device("cpu")
        [program] = cpu.build([affine(cpu)])
        before = set(os.listdir("/proc/self/task"))
        for _ in range(2):
            apply(cpu, program)
            workers = set(os.listdir("/proc/self/task")) - before
            states = ""
            while not states.endswith("SSS" * 10):  # one that never sleeps runs into the test's time limit
                time.sleep(0.01)
                states += "".join(pathlib.Path(f"/proc/self/task/{x}/stat").read_text().split()[2] for x in workers)
        print(len(workers))
    """
    assert run_python(code, LAZYGRAD_THREADS="4") == "3"


def test_a_child_that_is_forked_in_the_middle_of_a_plan_works():
    code = """
        import os, threading
        from lazygrad.runtime.backends import open_device
        from runtime.handwritten import X, affine, apply, launch, words
        cpu = open_device("cpu")
        [program] = cpu.build([affine(cpu)])
        executable, buffer = cpu.prepare([launch(cpu, program, (0, 0), (0, 0))] * 2000), cpu.upload(X)
        statuses = []
        def keep_busy():
            while len(statuses) < 5:
                executable.run([buffer], words(1, 1))
        threading.Thread(target=keep_busy).start()
        for _ in range(5):
            if os.fork() == 0:
                os._exit(int((apply(cpu, program, 3, 1) != 3 * X + 1).any()))
            statuses.append(os.wait()[1])
        print(statuses)
    """
    assert run_python(code, LAZYGRAD_THREADS="3") == "[0, 0, 0, 0, 0]"
