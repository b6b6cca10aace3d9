"""Looks for a program on which lazygrad and PyTorch differ, and makes it short."""

import contextlib
import textwrap
import time
import traceback
from typing import NamedTuple

import hypothesis

import lazygrad
from differential.checking import Refused, check, engine_features
from differential.program import Program
from differential.sketches import sketches
from differential.writing import write

EXAMPLES = 10  # for one seed. After so many, Hypothesis mostly varies the earlier ones.


def script(source, device, gpu_schedules, problem):
    """A Python program that repeats a failure."""
    return (
        f"{textwrap.indent(problem.strip(), '# ', lambda line: True)}\n# Run it with PYTHONPATH=.:tests\n"
        f'from differential.checking import check\n\nSOURCE = """\n{source}"""\n'
        f"check(SOURCE, {device!r}, gpu_schedules={gpu_schedules})\n"
    )


class Failure(NamedTuple):
    program: Program
    error: Exception


class Search:
    """A campaign overrides the methods that report progress."""

    def __init__(self, device="cpu", gpu_schedules=False, shrink_seconds=60):
        self.device, self.gpu_schedules, self.shrink_seconds = device, gpu_schedules, shrink_seconds
        self.failure, self.deadline, self.tried = None, None, {}

    def writing(self):
        """A sketch is about to become a program."""

    def starting(self, source):
        """A program is about to run."""

    def compared(self, program, features, counts):
        """A program has agreed, and is no part of shrinking a failure."""

    def failed(self, text):
        """This script shows the shortest failure so far."""

    def run(self, seeds):
        """The script of the first failure, or None. Each seed gives a few programs."""
        for seed in seeds:
            self.try_seed(seed)
            if self.failure:
                self.deadline = time.monotonic() + self.shrink_seconds
                self.prune()
                return self.script()
        return None

    def try_seed(self, seed):
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(sketches())
        def agrees(sketch):
            if self.is_late():
                raise _OutOfTime
            self.writing()
            if self.fails(write(sketch)):
                raise _Differs

        with contextlib.suppress(_Differs, _OutOfTime):
            agrees()

    def is_late(self):
        return self.deadline is not None and time.monotonic() > self.deadline

    def prune(self):
        """A sketch cannot say that one run, or one of the values that are read at the end, is enough."""
        while any(
            not self.is_late() and self.fails(x) and self.failure.program is x for x in self.failure.program.simpler()
        ):
            pass

    def fails(self, program):
        source = program.source
        if source not in self.tried:
            self.tried[source] = self._error(program, source)
        error = self.tried[source]
        if error is None or (self.failure and type(error) is not type(self.failure.error)):
            return False
        if self.failure is None or len(source) < len(self.failure.program.source):
            self.failure, self.deadline = (
                Failure(program, error),
                self.deadline or time.monotonic() + self.shrink_seconds,
            )
            self.failed(self.script())
        return True

    def _error(self, program, source):
        self.starting(source)
        try:
            with engine_features() as features:
                counts = check(source, self.device, self.gpu_schedules)
        except Refused:
            return None
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._require_working_device()
            return error
        if self.failure is None:
            self.compared(program, program.features | features, counts)
        return None

    def _require_working_device(self):
        """After a kernel has faulted every program fails, so shrinking would lose the one that did it."""
        try:
            lazygrad.tensor([1.0], device=self.device).tolist()
        except RuntimeError as error:
            raise DeviceLost(str(error)) from error

    def script(self):
        program, error = self.failure
        problem = "".join(traceback.format_exception(error, limit=-3))
        return script(program.source, self.device, self.gpu_schedules, problem)


class DeviceLost(BaseException):
    """It passes through Hypothesis and ends a campaign's worker, whose last program is then reported whole."""


class _Differs(Exception):
    pass


class _OutOfTime(BaseException):
    """Hypothesis lets this through, where it would shrink an ordinary exception."""
