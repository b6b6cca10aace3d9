"""The arguments of a list of launches as one array of 8-byte words, in which a run writes only what has changed."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import attrgetter, ne

from lazygrad.runtime.launch import Launch, Word
from lazygrad.runtime.memory import Buffer

_handle = attrgetter("handle")


class ArgumentTable:
    """`values` has each argument's address or word, and stays at `address`. Launch `i` starts at `starts[i]`."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.arguments = [argument for launch in launches for argument in launch.arguments]
        self.starts = list(accumulate((len(launch.arguments) for launch in launches), initial=0))[:-1]
        self.values = array("Q", [0] * len(self.arguments))
        self.address = self.values.buffer_info()[0]
        self.changed: set[int] = set()  # the arguments that were written, for whoever keeps copies to clear

        # A value is an offset plus one of the inputs, which are the words and then the buffers' addresses.
        words = max((a.position + 1 for a in self.arguments if isinstance(a, Word)), default=0)
        places = [(a.position, 0) if isinstance(a, Word) else (words + a.slot, a.offset) for a in self.arguments]
        self._words = struct.Struct(f"<{words}Q")
        self._inputs: list[int | None] = [None] * max((source + 1 for source, _ in places), default=0)
        self._uses: list[list[tuple[int, int]]] = [[] for _ in self._inputs]
        for argument, (source, offset) in enumerate(places):
            self._uses[source].append((argument, offset))

    def fill(self, buffers: Sequence[Buffer], words: bytes) -> None:
        if len(words) < self._words.size:
            raise IndexError(f"The launches read {self._words.size} bytes of words, but were given {len(words)}.")
        inputs, known = [*self._words.unpack_from(words), *map(_handle, buffers)], self._inputs
        if inputs == known:
            return
        if len(inputs) < len(known):
            raise IndexError(f"The launches use more buffers than the {len(buffers)} that they were given.")
        for source in compress(count(), map(ne, inputs, known)):
            known[source] = None  # in case Ctrl-C lands in the loop
            for argument, offset in self._uses[source]:
                self.values[argument] = inputs[source] + offset
                self.changed.add(argument)
            known[source] = inputs[source]
