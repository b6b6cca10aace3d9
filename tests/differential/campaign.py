"""Compares many programs, in several processes. It outlives a process that crashes or hangs."""

import argparse
import gc
import hashlib
import itertools
import math
import multiprocessing
import os
import secrets
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

SEEDS_OF_A_PROCESS = 150  # since loaded kernels add up
REPORTS = 20  # of progress, in a campaign


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m differential", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, opencl or cuda")
    parser.add_argument("--gpu-schedules", action="store_true", help="give OpenCL on a CPU the kernels of a real GPU")
    parser.add_argument("--count", type=int, default=1000, help="how many distinct programs to compare")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="a fresh one by default")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a limit for the whole campaign")
    parser.add_argument("--hang-seconds", type=float, default=300, help="a limit for one program")
    parser.add_argument("--shrink-seconds", type=float, default=30, help="a limit for each stage of shrinking")
    parser.add_argument("--out", type=Path, default=Path("build/campaign"), help="a folder for the failures")
    return parser.parse_args(arguments)


def work(options, number, pipe):
    """A worker's life. Only it imports the frameworks, after its threads have been limited."""
    from differential import search

    gc.freeze()  # or each full collection would walk all of PyTorch

    class Reporting(search.Search):
        def starting(self, source):
            pipe.send(("starting", search.script(source, self.device, self.gpu_schedules, "It crashed or hung.")))

        def writing(self):
            pipe.send(("starting", "# It was writing a program."))

        def compared(self, program, features, counts):
            pipe.send(("compared", hashlib.sha256(program.source.encode()).digest(), features, counts))

        def failed(self, text):
            pipe.send(("failed", text))

    for batch in range(SEEDS_OF_A_PROCESS):
        seed = f"{options.seed} {number} {batch}"
        Reporting(options.device, options.gpu_schedules, options.shrink_seconds).run([seed])
        pipe.send(("searched",))


class Worker:
    def __init__(self, options, number, target):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=target, args=(options, number, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.heard, self.running, self.failure = time.monotonic(), None, None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Campaign:
    def __init__(self, options, target=work):
        self.options, self.target, self.numbers, self.start = options, target, itertools.count(), time.monotonic()
        self.workers, self.programs, self.failures = [], set(), []
        self.features, self.elements = Counter(), Counter()

    def run(self):
        """Whether it compared programs, and found nothing."""
        try:
            while len(self.programs) < self.options.count and time.monotonic() - self.start < self.options.seconds:
                while len(self.workers) < self.options.workers:
                    self.workers.append(Worker(self.options, next(self.numbers), self.target))
                self.listen()
        finally:
            for worker in self.workers:
                worker.stop()
                self.save(worker.failure)
            print(self.summary(), flush=True)
        return bool(self.programs) and not self.failures

    def listen(self):
        ready = wait([worker.pipe for worker in self.workers], timeout=0.5)
        for worker in list(self.workers):
            if worker.pipe in ready:
                try:
                    self.hear(worker, *worker.pipe.recv())
                except EOFError:
                    worker.process.join(self.options.hang_seconds)
                    self.replace(worker, worker.process.exitcode and f"ended with status {worker.process.exitcode}")
            elif worker.running and time.monotonic() - worker.heard > self.options.hang_seconds:
                self.replace(worker, f"was silent for {self.options.hang_seconds:g} s")

    def hear(self, worker, kind, *contents):
        worker.heard = time.monotonic()
        if kind == "starting":
            (worker.running,) = contents
        elif kind == "failed":
            (worker.failure,) = contents
        elif kind == "searched":
            self.save(worker.failure)
            worker.failure = None
        elif contents[0] not in self.programs and any(contents[2].values()):
            self.programs.add(contents[0])
            self.features.update(contents[1])
            self.elements.update(contents[2])
            if len(self.programs) % math.ceil(self.options.count / REPORTS) == 0:
                print(f"{len(self.programs)} programs agreed in {time.monotonic() - self.start:.0f} s", flush=True)

    def replace(self, worker, problem):
        worker.stop()
        self.workers.remove(worker)
        self.save(worker.failure)
        if problem and worker.running is None:
            raise SystemExit(f"A worker {problem} before its first program.")
        if problem:
            self.save(f"# Its process {problem}.\n{worker.running}")

    def save(self, text):
        if text is not None and text not in self.failures:
            self.failures.append(text)
            path = self.options.out / f"{self.options.device}_{self.options.seed}_{len(self.failures)}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"--- {path}\n{text}", flush=True)

    def summary(self):
        total = max(self.elements.total(), 1)
        return (
            f"Programs with each feature: {', '.join(f'{name} {n}' for name, n in sorted(self.features.items()))}\n"
            f"Elements: {', '.join(f'{n / total:.2%} {how}' for how, n in self.elements.items())}\n"
            f"{len(self.programs)} distinct programs agreed and {len(self.failures)} failed on {self.options.device}, "
            f"with seed {self.options.seed}, in {time.monotonic() - self.start:.0f} s"
        )
