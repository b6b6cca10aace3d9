"""The file of weights: a head, and then each weight's elements. `runtime.ll` reads it."""

from __future__ import annotations

import struct
from itertools import accumulate
from pathlib import Path

import numpy as np

from lazygrad.engine import recorder
from lazygrad.exporting.capture import Model
from lazygrad.graph.index import round_up
from lazygrad.runtime.device import host_bytes
from lazygrad.runtime.llvm.device import ALIGNMENT

MAGIC = b"lazygrad"
VERSION = 1
HEAD = struct.Struct("<8sQQQ32x")  # the magic number, the version, the model's fingerprint and the checksum
_CHUNK_BYTES = 8 << 20


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def offsets(model: Model) -> list[int]:
    """Where each weight starts in the file, and then where the file ends."""
    return list(accumulate((aligned(x.spec.nbytes) for x in model.weights), initial=HEAD.size))


def write(path: Path, model: Model) -> None:
    checksum = 0
    with path.open("wb") as file:
        file.write(bytes(HEAD.size))
        for weight in model.weights:
            data = host_bytes(recorder.download(weight))
            for start in range(0, data.size, _CHUNK_BYTES):
                part = data[start : start + _CHUNK_BYTES]
                chunk = part.tobytes().ljust(aligned(part.size), b"\0")
                checksum += _checksum(chunk, file.tell())
                file.write(chunk)
        file.seek(0)
        file.write(HEAD.pack(MAGIC, VERSION, model.fingerprint, checksum % (1 << 64)))


def _checksum(chunk: bytes, offset: int) -> int:
    """A sum of the 8-byte words, weighted by their places. Any change in a single word changes it."""
    words = np.frombuffer(chunk, "<u8")
    places = np.arange(offset // 8, offset // 8 + words.size, dtype=np.uint64)
    return int(((words ^ (words >> 32)) * (2 * places + 1)).sum())
