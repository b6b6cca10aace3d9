"""The hash behind RANDOM: Threefry-2x32 with 13 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").

It needs only additions, shifts and exclusive ors, so it vectorizes on every target.
"""

from __future__ import annotations

from typing import Any

ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any], rounds: int = ROUNDS) -> tuple[Any, Any]:
    """The words may be anything with the operators of a uint32: NumPy arrays, or registers of a kernel."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for done in range(1, rounds + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        x = x + y
        y = ((y << turn) | (y >> (32 - turn))) ^ x
        if done % 4 == 0:
            x, y = x + keys[done // 4 % 3], y + (keys[(done // 4 + 1) % 3] + done // 4)
    return x, y
