"""Which launches must wait for which, going by the bytes that they read and write."""

from __future__ import annotations

from collections.abc import Sequence

from lazygrad.runtime.launch import Launch


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch the fewest earlier ones to wait for. Two slots may have one buffer only if neither is written.

    Memory is cut into pieces wherever an argument starts or ends. A set of launches is an integer, with a bit each.
    """
    touched = [launch.accesses() for launch in launches]
    bounds = sorted({place for spans in touched for start, end, _ in spans for place in (start, end)})
    piece_at = {place: piece for piece, place in enumerate(bounds)}
    writer, users = [0] * len(bounds), [0] * len(bounds)  # of each piece: the last writer, and all since then
    ancestors: list[int] = []
    waits = []
    for position, spans in enumerate(touched):
        bit, conflicts = 1 << position, 0
        for start, end, writes in spans:
            for piece in range(piece_at[start], piece_at[end]):
                if writes:
                    conflicts |= users[piece]
                    writer[piece] = users[piece] = bit
                else:
                    conflicts |= writer[piece]
                    users[piece] |= bit
        direct, implied = [], bit
        while conflicts := conflicts & ~implied:
            direct.append(conflicts.bit_length() - 1)
            implied |= ancestors[direct[-1]]
        waits.append(direct[::-1])
        ancestors.append(implied)
    return waits
