"""Ctrl-C during a plan. A kernel or a hook on calls sends the signal, so no test depends on when it comes."""

import itertools
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import EVERYWHERE
from runtime.handwritten import run_python

import lazygrad
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.launch import Launch, Source

# It then waits for longer than the pool does between two looks.
CTRL_C = """
declare i32 @raise(i32)
declare i32 @usleep(i32)
define void @ctrl_c(ptr %arguments, i64 %block, ptr %scratch) {
  %armed = load ptr, ptr %arguments
  %was = atomicrmw xchg ptr %armed, i8 0 monotonic
  %fires = icmp ne i8 %was, 0
  br i1 %fires, label %fire, label %exit
fire:
  call i32 @raise(i32 2)
  call i32 @usleep(i32 110000)
  br label %exit
exit:
  ret void
}
"""


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def ctrl_c(monkeypatch):
    """`ctrl_c("first")` makes the next plan send SIGINT once, before its first launch, and "last" after its last."""
    cpu = open_device("cpu")
    prepare, armed = cpu.prepare, {"first": np.zeros(1, np.uint8), "last": np.zeros(1, np.uint8)}

    def sender(when, undoable):
        text = CTRL_C.replace("load ptr, ptr %arguments", f"inttoptr i64 {armed[when].ctypes.data} to ptr")
        return Launch(*cpu.build([Source("ctrl_c", text)]), 1, 1, 0, (), undoable=undoable)

    def with_senders(launches):
        return prepare([sender("first", True), *launches, sender("last", launches[-1].undoable)])

    monkeypatch.setattr(cpu, "prepare", with_senders)
    return lambda when: armed[when].fill(1)


@pytest.mark.parametrize("when", ["first", "last"])
def test_an_update_in_place_happens_once(ctrl_c, when):
    x = lazygrad.tensor([1.0, 2.0], device="cpu")
    x.mul_(3)
    ctrl_c(when)
    with pytest.raises(KeyboardInterrupt):
        x.realize()
    assert len(lazygrad.kernels(x)) == (when == "first")
    assert x.tolist() == [3, 6]


@pytest.mark.parametrize("when", ["first", "last"])
def test_a_handler_of_the_programs_own_sees_the_results(ctrl_c, when):
    x, seen = lazygrad.tensor([1.0, 2.0], device="cpu"), []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(x.tolist()))
    x.mul_(3)
    ctrl_c(when)
    assert x.tolist() == [3, 6]
    assert seen == [[3, 6]]


@pytest.mark.parametrize("wrap", [lambda step: step, lazygrad.jit], ids=["lazy", "jit"])
@pytest.mark.parametrize("when", ["first", "last"])
def test_a_training_step_happens_whole_or_not_at_all(ctrl_c, wrap, when):
    weights = [lazygrad.zeros(size, device="cpu", requires_grad=True) for size in (3, 5)]
    optimizer = lazygrad.optim.SGD(weights, lr=1)

    @wrap
    def step():
        optimizer.zero_grad()
        (weights[0].sum() + weights[1].sum()).backward()
        optimizer.step()

    for _ in range(4):
        step()
    ctrl_c(when)
    with pytest.raises(KeyboardInterrupt):
        step()
    step()
    steps = 5 if wrap is lazygrad.jit and when == "first" else 6  # a lazy step stays pending
    assert lazygrad.cat(weights).tolist() == [-steps] * 8


@pytest.mark.parametrize("threads", ["1", "3"])
def test_one_long_kernel_is_left_unfinished(threads):
    code = '''
        import signal
        import numpy as np
        from lazygrad.runtime.backends import open_device
        from lazygrad.runtime.launch import Launch, Pointer, Source
        from runtime.handwritten import X, affine, apply
        SLOW = """
            declare i32 @raise(i32)
            declare i32 @usleep(i32)
            define void @slow(ptr %arguments, i64 %block, ptr %scratch) {
              %counter = load ptr, ptr %arguments
              %count = atomicrmw add ptr %counter, i64 1 monotonic
              %first = icmp eq i64 %count, 0
              %signal = select i1 %first, i32 2, i32 0
              call i32 @raise(i32 %signal)
              call i32 @usleep(i32 10000)
              ret void
            }"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cpu, count = open_device("cpu"), np.int64([0])
        slow, other = cpu.build([Source("slow", SLOW), affine(cpu)])
        counter = cpu.upload(count)
        try:
            cpu.prepare([Launch(slow, 5000, 1, 0, (Pointer(0, 0, 8),), undoable=True)]).run([counter], b"")
        except KeyboardInterrupt:
            cpu.download(counter, count)
            print(0 < count[0] < 2500, (apply(cpu, other) == X).all())
    '''
    assert run_python(code, LAZYGRAD_THREADS=threads) == "True True"


def is_interrupted(action, moment):
    """Send SIGINT at one of the calls and returns that it makes, if it has so many."""
    moments = itertools.count()

    def watch(frame, event, argument):
        # No signal arrives just before a call into C, and Python 3.12.3 corrupts its arguments if one does.
        if event != "c_call" and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(moments) <= moment, "the interrupt was lost"
    return False


@pytest.mark.parametrize("wrap", [lambda step: step, lazygrad.jit], ids=["lazy", "jit"])
def test_ctrl_c_at_any_moment_of_a_step(device, wrap):
    weights = [lazygrad.zeros(shape, device=device, requires_grad=True) for shape in (3, (5, 7))]
    optimizer = lazygrad.optim.SGD(weights, lr=1)

    @wrap
    def step():
        optimizer.zero_grad()
        (weights[0].sum() + weights[1].sum()).backward()
        optimizer.step()

    def steps_taken():
        (value,) = {-number for x in weights for number in x.numpy(force=True).flat}
        return value

    for moment in itertools.count(0, 1 if EVERYWHERE else 7):
        step(), step()
        before = steps_taken()
        if not is_interrupted(step, moment):
            break
        assert steps_taken() - before in (0, 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and lazygrad.is_grad_enabled()
    assert moment > 100


@pytest.mark.parametrize("options", [[], ["jit"], ["handler"]], ids=["lazy", "jit", "own handler"])
def test_signals_at_random_moments_lose_no_save_and_are_never_lost(device, options):
    script = Path(__file__).with_name("interrupted_training.py")
    done = subprocess.run([sys.executable, script, "150", device, *options], capture_output=True, text=True)
    assert (done.stdout.strip(), done.returncode) == ("0 0", 0), done.stderr


def test_a_program_that_catches_ctrl_c_while_a_plan_is_built_ends_with_status_0():
    code = """
        import sys
        import lazygrad
        def watch(frame, event, argument):
            if frame.f_code.co_name == "<module>" and frame.f_code.co_filename in ("<string>", "<sizes>"):
                raise KeyboardInterrupt
        (lazygrad.ones(2, device="cpu") * 2).tolist()
        sys.setprofile(watch)
        try:
            (lazygrad.ones(3, device="cpu") * 2).tolist()
        except KeyboardInterrupt:
            print("caught")
    """
    assert run_python(code) == "caught"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGQUIT", "SIGTSTP", "SIGXCPU", "SIGVTALRM"])
def test_a_handler_of_another_signal_waits_for_the_results(monkeypatch, name):
    x, seen, cpu = lazygrad.tensor([1.0, 2.0], device="cpu"), [], open_device("cpu")
    run, sent = cpu._threads.run, signal.Signals[name]

    def run_and_signal(*arguments):
        monkeypatch.undo()
        run(*arguments)
        signal.raise_signal(sent)

    previous = signal.signal(sent, lambda number, frame: seen.append(x.tolist()))
    try:
        monkeypatch.setattr(cpu._threads, "run", run_and_signal)
        x.mul_(3).realize()
    finally:
        signal.signal(sent, previous)
    assert (x.tolist(), seen) == ([3, 6], [[3, 6]])


def test_a_handler_may_wait_for_a_thread_that_computes(ctrl_c):
    x, seen = lazygrad.tensor([1.0, 2.0], device="cpu"), []
    saver = threading.Thread(target=lambda: seen.append((x + 1).tolist()), daemon=True)

    def handler(number, frame):
        saver.start()
        saver.join(20)
        seen.append("joined")

    signal.signal(signal.SIGINT, handler)
    x.mul_(3)
    ctrl_c("last")
    x.realize()
    assert seen == [[4, 7], "joined"]
