"""The arguments of a list of launches as one array of 8-byte words, in which a run writes only what has changed."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import ne

from lazygrad.runtime.launch import Launch, Word
from lazygrad.runtime.memory import Buffer


class ArgumentTable:
    """`values` has each argument's address or word, and stays at `address`. Launch `i` starts at `starts[i]`."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.arguments = [argument for launch in launches for argument in launch.arguments]
        self.starts = list(accumulate((len(launch.arguments) for launch in launches), initial=0))[:-1]
        self.values = array("Q", [0] * len(self.arguments))
        self.address = self.values.buffer_info()[0]
        self.changed: set[int] = set()  # the arguments that were written. A caller that keeps copies clears it.

        # For each word and each buffer: the arguments that take it, with the offset that they add.
        words: dict[int, list[tuple[int, int]]] = {}
        slots: dict[int, list[tuple[int, int]]] = {}
        for argument, x in enumerate(self.arguments):
            if isinstance(x, Word):
                words.setdefault(x.position, []).append((argument, 0))
            else:
                slots.setdefault(x.slot, []).append((argument, x.offset))
        self._words, self._addresses = _Inputs(words), _Inputs(slots)
        self._format = struct.Struct(f"<{len(self._words.known)}Q")

    def fill(self, buffers: Sequence[Buffer], words: bytes) -> None:
        if len(words) < self._format.size:
            raise IndexError(f"The launches read {self._format.size} bytes of words, but were given {len(words)}.")
        if self._format.size and (numbers := [*self._format.unpack_from(words)]) != self._words.known:
            self._write(self._words, numbers)
        if (addresses := [buffer.handle for buffer in buffers]) != self._addresses.known:
            if len(addresses) < len(self._addresses.known):
                raise IndexError(f"The launches use more buffers than the {len(buffers)} that they were given.")
            self._write(self._addresses, addresses)

    def _write(self, inputs: _Inputs, new: list[int]) -> None:
        for source in compress(count(), map(ne, inputs.known, new)):
            inputs.known[source] = None  # in case Ctrl-C lands in the loop
            for argument, offset in inputs.uses[source]:
                self.values[argument] = new[source] + offset
                self.changed.add(argument)
            inputs.known[source] = new[source]


class _Inputs:
    """The words or the buffers of a table: the arguments that take each, and its value in the last run."""

    def __init__(self, uses: dict[int, list[tuple[int, int]]]) -> None:
        self.uses = [uses.get(source, []) for source in range(max(uses, default=-1) + 1)]
        self.known: list[int | None] = [None] * len(self.uses)
