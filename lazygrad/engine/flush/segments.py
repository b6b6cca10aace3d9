"""Cuts a recording at the turns of its loops, so that a loop is compiled once however often it turns.

Each call is spelled as one letter, which stands for its structure. A loop is then a word that repeats:

    e lrl lrl lrl lrl s GRG GRG GRG GRG uuuu        the forward turns, the backward turns, and an update

A word is a *turn* if its products read the same weights each time, if they have another number of rows each time, as
a mixture's experts do, if it repeats very often, or if work of the same letters has repeated it a changing number of
times. A model's layers and an optimizer's updates repeat too, but are none of these, and stay together. Any cut is
correct, and a recording that goes on to repeat exactly is joined again, so a wrong guess costs little.
"""

from __future__ import annotations

import os.path
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import ref

from lazygrad.cache import BoundedCache
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.graph.index import ceildiv, power_of_two
from lazygrad.settings import settings

MIN_CALLS = 12  # of a recording that is worth a look
MIN_LOOP_CALLS = 64  # of a loop that is cut before its length has been seen to change
MIN_TURNS = 4
MANY_TURNS = 128
MIN_WEIGHT_READS = 8
MIN_RAGGED_SIZES = 6
CHANGING_COUNTS = 3  # Two different counts may just be a first step and the later ones.
MIN_SEGMENT_CALLS = 16  # shorter turns run several at a time
MAX_PROGRAMS = 256

# A recording that repeats exactly becomes one plan after so many runs in a row, or more if it is long to build.
LINK_AFTER, LINK_AFTER_CHANGES, CALLS_FOR_A_RUN = 3, 8, 256
MAX_LINKED_SIZES = 16  # of one operation


class Segment(NamedTuple):
    device: str
    roots: list[Lazy]
    values: list[ref[Lazy]]  # weak, so that each is freed after its last reader


class _Program:
    """What is known of the recordings that have one set of letters."""

    def __init__(self) -> None:
        self.counts: dict[str, set[int]] = defaultdict(set)  # how often each letter has occurred in one
        self.changing: set[str] = set()  # the letters that seem to belong to loops
        self.turns: list[str] = []
        self.groups: dict[str, int] = {}  # several short turns in a row, and the length of one
        self.pattern: re.Pattern[str] | None = None  # matches a segment of turns
        self.plain: BoundedCache[str, None] = BoundedCache(64)  # stretches that have been searched for loops in vain
        self.last, self.streak, self.changes = 0, 0, 0  # the hash of the latest recording, and its runs in a row

    def has_settled(self, calls: Sequence[Lazy]) -> bool:
        """Whether the recording is worth one plan. Not if its sizes grow, since each needs kernels of its own."""
        traced_ops = tuple([x.action for x in calls])
        is_same, self.last = hash(traced_ops) == self.last, hash(traced_ops)
        self.streak, self.changes = self.streak * is_same + 1, self.changes + (not is_same)
        if self.streak < max(LINK_AFTER if self.changes < 3 else LINK_AFTER_CHANGES, len(calls) / CALLS_FOR_A_RUN):
            return False
        return max(Counter(x.structure for x in set(traced_ops)).values()) <= MAX_LINKED_SIZES

    def count(self, text: str) -> None:
        for letter, count in Counter(text).items():
            if letter not in self.changing:
                self.counts[letter].add(count)
                if len(self.counts[letter]) >= CHANGING_COUNTS:
                    self.changing.add(letter)
                    self.plain.clear()

    def add(self, turns: Sequence[str]) -> None:
        self.turns += turns
        for turn in (x for x in turns if len(x) < MIN_SEGMENT_CALLS):
            self.groups[turn * power_of_two(ceildiv(MIN_SEGMENT_CALLS, len(turn)))] = len(turn)
        words = sorted(dict.fromkeys([*self.groups, *self.turns]), key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, words))})")

    def pieces(self, text: str) -> list[str]:
        """What lies between the segments of turns, which may be nothing, alternating with those segments."""
        return [text] if self.pattern is None else self.pattern.split(text)


class Segmenter:
    def __init__(self) -> None:
        self.programs: BoundedCache[frozenset[str], _Program] = BoundedCache(MAX_PROGRAMS)

    def split(self, steps: Sequence[Lazy], roots: Collection[Lazy]) -> list[Segment] | None:
        """The segments of the steps, in order, unless they have no loop."""
        if len(steps) < MIN_CALLS:
            return None
        # A view belongs to each segment that reads it.
        calls = [x for x in steps if type(x.action) is not int and (not x.action.structure.is_free or x in roots)]
        structures = [x.action.structure for x in calls]
        if any(x.is_effect for x in set(structures)):  # a plan moves its collectives, to overlap them with kernels
            return None
        text = "".join([x.letter for x in structures])
        program, ends = self._program(text), [0]
        if program.has_settled(calls):
            return None
        while turns := _new_turns(program, pieces := program.pieces(text), calls):
            program.add(turns)
        for piece in filter(None, pieces):
            start, end, period = ends[-1], ends[-1] + len(piece), program.groups.get(piece)
            is_ragged = period and not _repeats_sizes(calls[start:end], period)  # each would be a variable of its own
            ends += range(start + period, end + 1, period) if period and is_ragged else [end]
        return [_segment(calls[start:end], roots) for start, end in pairwise(ends)] if len(ends) > 2 else None

    def _program(self, text: str) -> _Program:
        if settings.numerics.deterministic:  # cuts can change rounding, so they must follow from the calls alone
            return _Program()
        letters = frozenset(text)
        program = self.programs.put(letters, self.programs.get(letters) or _Program())
        program.count(text)
        return program


def _repeats_sizes(calls: Sequence[Lazy], period: int) -> bool:
    traced_ops = [x.action for x in calls]
    return traced_ops[period:] == traced_ops[:-period]


def _segment(calls: Sequence[Lazy], roots: Collection[Lazy]) -> Segment:
    values = [reference for x in calls for reference in x.results or (ref(x),)]
    own_roots = [x for reference in values if (x := reference()) is not None and x in roots]
    return Segment(calls[0].spec.device, own_roots, values)


def _new_turns(program: _Program, pieces: Sequence[str], calls: Sequence[Lazy]) -> list[str]:
    """The turns of one more loop, from among the pieces that are no turns yet."""
    starts = list(accumulate(map(len, pieces), initial=0))
    for start, text in zip(starts[::2], pieces[::2], strict=True):
        if len(text) >= MIN_TURNS and text not in program.plain:
            stretch = calls[start : start + len(text)]
            for anchors in _ragged_products(stretch):
                if turns := _turns(text, anchors):
                    return turns
            for anchors in _reading_weights(stretch):
                if (program.turns or anchors[-1] - anchors[0] >= MIN_LOOP_CALLS) and (turns := _turns(text, anchors)):
                    program.changing.update(_in_step(pieces, len(anchors)))
                    program.plain.clear()
                    return turns
            program.changing.update(_countless(stretch))
            for anchors in _occurrences(text, program.changing):
                if (turns := _turns(text, anchors)) and program.changing.issuperset("".join(turns)):
                    return turns
            program.plain.put(text, None)
    return []


def _in_step(pieces: Sequence[str], turns: int) -> list[str]:
    """Letters whose counts are near a multiple of a loop's turns. They belong to it, as the terms of its loss do."""
    counts = Counter("".join(pieces)).items()
    return [letter for letter, count in counts if count + 1 >= turns and (count + 1) % turns <= 2]


def _reading_weights(calls: Sequence[Lazy]) -> Iterator[list[int]]:
    """For each value that a loop's products read again and again, the positions of those products."""
    readers: dict[tuple[str, Lazy], list[int]] = defaultdict(list)
    products = [position for position, x in enumerate(calls) if x.action.structure.is_heavy]
    for position in products:
        for source in dict.fromkeys(map(_source, calls[position].inputs)):
            readers[calls[position].action.structure.letter, source].append(position)
    repeated = [positions for positions in readers.values() if len(positions) >= MIN_WEIGHT_READS]
    looping = {position for positions in repeated for position in positions}
    for positions in sorted(repeated, key=len, reverse=True):
        inside = [x in looping for x in products if positions[0] <= x <= positions[-1]]
        # Layers may all read one mask, but most of their products have weights of their own.
        if 2 * sum(inside) > len(inside):
            yield positions


def _countless(calls: Sequence[Lazy]) -> list[str]:
    """Letters that occur more often than a model has layers, and with one set of sizes, unlike its parameters."""
    traced_ops = Counter(x.action for x in calls)
    letters = Counter(x.action.structure.letter for x in calls)
    many = ((x.structure.letter, count) for x, count in traced_ops.items() if count >= MANY_TURNS)
    return [letter for letter, count in many if count >= 0.9 * letters[letter]]


def _ragged_products(calls: Sequence[Lazy]) -> Iterator[list[int]]:
    """The positions of products that have one operand of the same shape, and many shapes for another."""
    alike: dict[tuple[str, int, Spec], list[int]] = defaultdict(list)
    for position, x in enumerate(calls):
        for place, operand in enumerate(x.inputs) if x.action.structure.is_heavy else ():
            alike[x.action.structure.letter, place, operand.spec].append(position)
    return (x for x in alike.values() if len({calls[position].action for position in x}) >= MIN_RAGGED_SIZES)


def _source(x: Lazy) -> Lazy:
    """What a value is only a view or a cast of."""
    for _ in range(4):
        if len(x.inputs) != 1 or not x.is_call or not x.action.structure.is_pointwise:
            break
        x = x.inputs[0]
    return x


def _occurrences(text: str, letters: Collection[str]) -> Iterator[list[int]]:
    """The positions of each of the letters. The rarest comes first, which is the likeliest to occur once a turn."""
    for letter, count in sorted(Counter(text).items(), key=lambda item: item[1]):
        if count >= MIN_TURNS and letter in letters:
            yield [match.start() for match in re.finditer(re.escape(letter), text)]


def _turns(text: str, anchors: Sequence[int]) -> list[str]:
    """The words between the anchors, if they mostly repeat. They are shifted back to where the loop begins."""
    words = Counter(text[start:end] for start, end in pairwise(anchors))
    turns = [word for word, count in words.items() if count > 1]
    if 2 * sum(words[turn] * len(turn) for turn in turns) <= anchors[-1] - anchors[0]:
        return []
    shared = os.path.commonprefix([text[: anchors[0]][::-1], *(turn[:0:-1] for turn in turns)])[::-1]
    shifted = [shared + turn[: len(turn) - len(shared)] for turn in turns]
    return shifted if all(turn in text for turn in shifted) else turns  # the search ends only if each is found
