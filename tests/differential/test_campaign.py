"""A campaign counts what its workers compare, and outlives them. These workers only pretend to run programs."""

import itertools
import os
import signal
import threading

import pytest

from differential.campaign import Campaign, parse


def pretend(options, number, pipe):
    """The first crashes, the second hangs, and the third finds a failure. Others send each program twice."""
    pipe.send(("starting", f"program {number}"))
    if number == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if number == 1:
        threading.Event().wait()
    if number == 2:
        for message in (("failed", "long"), ("failed", "short"), ("searched",)):
            pipe.send(message)
        return
    for count in itertools.count():
        pipe.send(("compared", count // 2, {"view"}, {"identical": 3, "left open": 1}))


@pytest.fixture
def worker(monkeypatch, request):
    """A new process must be able to import it."""
    monkeypatch.syspath_prepend(request.path.parent)
    return __import__(request.path.stem).pretend


def test_it_reports_crashes_hangs_and_failures_and_goes_on(worker, tmp_path, capsys):
    options = parse(["--workers=1", "--count=5", "--hang-seconds=1", f"--out={tmp_path}"])
    assert not Campaign(options, worker).run()
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == [
        "# Its process ended with status -9.\nprogram 0",
        "# Its process was silent for 1 s.\nprogram 1",
        "short",
    ]
    printed = capsys.readouterr().out
    assert "3 programs agreed in" in printed
    assert all(part in printed for part in ("view 5", "75.00% identical", "5 distinct programs agreed and 3 failed"))


def test_one_that_compared_nothing_does_not_pass(capsys):
    assert not Campaign(parse(["--seconds", "0"])).run()
    assert "0 distinct programs" in capsys.readouterr().out
