"""What lazygrad takes from CPython's internals: reference counts, dict versions, and the cycle collector.

Reference counts tell whether the program still holds a value, and so whether it must be stored and whether its memory
may be overwritten. A debugger or a traceback can only raise a count, which makes lazygrad keep too much, and is safe.
A stray local variable does the same, which is why callers `del` theirs before they count.

Signal handlers, the other thing that lazygrad borrows from the interpreter, are in `runtime/process.py`.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

# `reference_count(holder.attribute) == ALONE` if nothing else refers to the object, and each other reference adds one.
# The same holds for `map(reference_count, a_list)`. Never pass a local variable: Python versions count those unequally.
reference_count = sys.getrefcount
(ALONE,) = map(reference_count, [object()])

MAX_ALLOWANCE = 400_000  # objects
SPARE_ALLOWANCE = 256  # so that a count which creeps up does not set the threshold at every flush
# Cycles may hold arrays and tensors. So an allowance lasts only so many flushes, or more while a history grows,
MAX_FLUSHES, MAX_FLUSHES_OF_HISTORY = 32, 1024
# and it ends once the memory in use has stayed this far above its lowest for several flushes, unlike a step's own.
MAX_GROWTH_BYTES, MAX_FLUSHES_GROWN = 64 << 20, 3
PATIENCE = 10  # while memory does not grow, full collections are this many times rarer. One can cost ten steps.
MIN_SWEPT = 20_000  # objects, which take a few milliseconds to visit


def define_dict(cls: type, descriptor: Any) -> None:
    """Give a new class its own `__dict__` descriptor, which `setattr` refuses and only a metaclass could do."""
    (namespace,) = gc.get_referents(vars(cls))
    namespace["__dict__"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


# Each change to a dict gives it a new version (PEP 509), which is the word after its size. From 3.13 on, some do not.
HAS_DICT_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_VERSION_OFFSET = object.__basicsize__ + 8


class DictMemo:
    """Remembers that a test has passed, until one of the dicts that it reads is changed.

    Reading the versions of a thousand dicts takes about as long as looking up fifty items. Where Python has none,
    the test runs every time.
    """

    def __init__(self, dicts: Iterable[dict[Any, Any]], reads_order: bool = True) -> None:
        """`reads_order` says whether the test may depend on the order of an `OrderedDict`, which has no version."""
        self._dicts = list(dicts)  # which keeps their addresses valid
        self._passed: bytes | None = None  # the versions at the start of the last test that passed
        kinds = {dict} if reads_order else {dict, OrderedDict}  # another subclass may have further state
        has_versions = HAS_DICT_VERSIONS and self._dicts and kinds.issuperset(map(type, self._dicts))
        self._read = _word_reader([id(x) + _VERSION_OFFSET for x in self._dicts]) if has_versions else None

    def passes(self, test: Callable[..., bool], *arguments: Any) -> bool:
        if self._read is None:
            return test(*arguments)
        if (versions := self._read().tobytes()) != self._passed:
            if not test(*arguments):
                return False
            self._passed = versions
        return True


def _word_reader(addresses: list[int]) -> Callable[[], Any]:
    """A function that gives an array of the 8 bytes at each address, and reads none of the memory between them."""
    places = (np.array(addresses) - min(addresses)) // 8
    span = (ctypes.c_uint64 * (int(places.max()) + 1)).from_address(min(addresses))
    return partial(np.frombuffer(memoryview(span), np.uint64).take, places)


class Collector:
    """Keeps Python's cycle collector away from a step's recorded calls, which have no cycles and die at its flush.

    Left alone, it visits them several times, takes them for old, and so starts a full collection every few steps. So it
    is paused while they are made. Between pauses it runs, but with its threshold raised by an *allowance* of as many
    objects as the calls may have. That lasts for several steps, since each collection brings a full one nearer.
    """

    def __init__(self) -> None:
        self._paused = False
        self._program_threshold = self._raised_threshold = self._allowance = 0
        self._flushes = self._fewest_bytes = 0  # since the allowance began
        self._flushes_grown = 0  # in a row
        self._older_counts: tuple[int, ...] | None = None  # at the last flush, if a history was growing
        self._stoppers: set[object] = set()  # one for each open `stopped` block

    def pause(self) -> None:
        """Disable the collector until `resume` or the next flush, so a long call that reads values still collects."""
        if gc.isenabled():
            self._paused = True
            gc.disable()

    def resume(self) -> None:
        if self._paused:
            if 2 * (young := gc.get_count()[0]) > self._allowance:
                self._allow(min(2 * young + SPARE_ALLOWANCE, MAX_ALLOWANCE))
            gc.enable()
            self._paused = False  # last, or Ctrl-C before this line would leave the collector off for good

    def sweep(self) -> None:
        """Collect the cycles that a large build has left, which would otherwise make some later step a slow one."""
        if gc.get_count()[0] > MIN_SWEPT:
            self._collect(1)

    def _collect(self, generation: int) -> None:
        if self._paused and gc.get_threshold()[0]:  # or else the program has turned the collector off
            gc.collect(generation)

    def after_flush(self, bytes_in_use: int, expects_backward: bool) -> None:
        """End the pause. After many flushes collect the young objects, and end the allowance if memory has grown."""
        if expects_backward and self._older_counts not in (None, gc.get_count()[1:]):
            # A collection between two flushes of one history has hidden its size from `resume`.
            self._allow(min(2 * gc.get_threshold()[0], MAX_ALLOWANCE))
        if not self._flushes or bytes_in_use < self._fewest_bytes:
            self._fewest_bytes = bytes_in_use
        self._flushes += 1
        self._flushes_grown = self._flushes_grown + 1 if bytes_in_use > self._fewest_bytes + MAX_GROWTH_BYTES else 0
        most = MAX_FLUSHES_OF_HISTORY if expects_backward else MAX_FLUSHES
        if self._flushes >= most or self._flushes_grown >= MAX_FLUSHES_GROWN:
            self._review_allowance()
        self._older_counts = gc.get_count()[1:] if expects_backward else None
        self.resume()

    def _review_allowance(self) -> None:
        """Collect the young objects and go on, or else leave the collector to itself."""
        self._flushes, (young, middle, old), (_, most_middle, most_old) = 0, gc.get_count(), gc.get_threshold()
        if self._flushes_grown >= MAX_FLUSHES_GROWN or old >= PATIENCE * most_old:
            self._allow(0)
            if self._paused:  # `resume` would grant a new allowance
                gc.enable()
                self._paused = False
        elif young > self._program_threshold:  # an automatic collection might be a full one
            self._collect(int(middle > most_middle))

    def _allow(self, objects: int) -> None:
        self._allowance = objects
        if (threshold := gc.get_threshold()[0]) != self._raised_threshold:
            self._program_threshold = threshold
        self._raised_threshold = self._program_threshold and self._program_threshold + objects  # 0 means never
        if self._raised_threshold != threshold:
            gc.set_threshold(self._raised_threshold)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Disable the collector for a whole block, flushes included. If threads overlap, until the last block ends."""
        block = object()
        self.resume()
        if self._stoppers or gc.isenabled():
            self._stoppers.add(block)
            gc.disable()
        try:
            yield
        finally:
            if block in self._stoppers:
                self._stoppers.remove(block)
                if not self._stoppers:
                    gc.enable()

    def after_fork(self) -> None:
        """Enable the collector in a child process, which lacks the threads that would have done so."""
        self.resume()
        if self._stoppers:
            self._stoppers.clear()
            gc.enable()


collector = Collector()
os.register_at_fork(after_in_child=collector.after_fork)
