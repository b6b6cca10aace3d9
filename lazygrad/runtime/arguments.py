"""The arguments of a list of launches as one array of 8-byte words, which is refilled without a Python loop."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from lazygrad.runtime.launch import Launch, Word
from lazygrad.runtime.memory import Buffer


class ArgumentTable:
    """`values` has each argument's address or word, and never moves. Launch `i` starts at `starts[i]`."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.arguments = [argument for launch in launches for argument in launch.arguments]
        self.starts = list(accumulate((len(launch.arguments) for launch in launches), initial=0))[:-1]
        self.values = np.zeros(len(self.arguments), np.uint64)

        # A value is an offset plus one of the inputs, which are the words and then the buffers' addresses.
        words = max((a.position + 1 for a in self.arguments if isinstance(a, Word)), default=0)
        places = [(a.position, 0) if isinstance(a, Word) else (words + a.slot, a.offset) for a in self.arguments]
        self._sources = np.array([source for source, _ in places], np.intp)
        self._offsets = np.array([offset for _, offset in places], np.uint64)
        self._word_bytes = 8 * words
        self._inputs: bytes | None = None

    def fill(self, buffers: Sequence[Buffer], words: bytes) -> None:
        if len(words) < self._word_bytes:
            raise IndexError(f"The launches read {self._word_bytes} bytes of words, but were given {len(words)}.")
        inputs = words[: self._word_bytes] + array("Q", [buffer.handle for buffer in buffers]).tobytes()
        if inputs != self._inputs:
            self._inputs = None  # in case Ctrl-C lands between the next two lines
            np.add(np.frombuffer(inputs, np.uint64)[self._sources], self._offsets, self.values)
            self._inputs = inputs
