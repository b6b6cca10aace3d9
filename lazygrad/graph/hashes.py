"""The hashes behind RANDOM. A word may be anything with the operators of a uint32: a NumPy array, or a register."""

from __future__ import annotations

from typing import Any

QUICK = 2  # the word of RANDOM that `_quick` gives. Words 0 and 1 are Threefry's.
ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def random_word(key: tuple[Any, Any], counter: tuple[Any, Any], word: int) -> Any:
    return _quick(key, counter) if word == QUICK else threefry(key, counter)[word]


def _quick(key: tuple[Any, Any], counter: tuple[Any, Any]) -> Any:
    """A sixth of Threefry's work, for dropout. Only the high bits are good, and only with a mixed key."""
    x = counter[0] * 0x9E3779B1 + key[0]
    x = (x ^ (x >> 16)) * 0x21F0AAAD + (counter[1] * 0x85EBCA6B + key[1])
    return (x ^ (x >> 15)) * 0x735A2D97


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any], rounds: int = ROUNDS) -> tuple[Any, Any]:
    """Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for done in range(1, rounds + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        x = x + y
        y = ((y << turn) | (y >> (32 - turn))) ^ x
        if done % 4 == 0:
            x, y = x + keys[done // 4 % 3], y + (keys[(done // 4 + 1) % 3] + done // 4)
    return x, y
