"""PyTorch's zip format: a pickle, and one record for each storage."""

from __future__ import annotations

import json
import os
import struct
import zipfile
from collections.abc import Iterable
from typing import IO, Any

from lazygrad.serialization.pickling import Pickled, location_tag
from lazygrad.serialization.placement import home_device
from lazygrad.serialization.storages import MAX_GROWTH, Reader, Unpickle

MAGIC = b"PK\x03\x04"
ALIGNMENT = 64  # of each record's bytes in the file, which lets PyTorch map them
MAX_PICKLE_GROWTH = 16  # each byte of a pickle can become an object
_DEVICES = "lazygrad_devices.json"  # what the pickle cannot say. PyTorch ignores it.
_PADDING = b"FB"  # the id of the header field that PyTorch pads with


class _Zip(zipfile.ZipFile):
    """A `ZipFile` without its finalizer, which would swallow a Ctrl-C. It owns no file, so it needs none."""

    __del__: Any = staticmethod(tuple)


class _Counting:
    """A stream without `seek`, so that any file can be written to, and offsets count from the archive's start."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.count = file, 0

    def write(self, data: Any) -> int:
        self.file.write(data)
        self.count += len(data)
        return len(data)

    def tell(self) -> int:
        return self.count

    def flush(self) -> None:
        """`ZipFile` calls it. `save` flushes the file itself."""


def write(content: Pickled, file: IO[bytes]) -> None:
    devices = {x.key: str(x.tensor.device) for x in content.storages if str(x.tensor.device) != location_tag(x.tensor)}
    records = {"data.pkl": content.data, "byteorder": b"little", "version": b"3\n"}
    if devices or home_device() != "cpu":
        records[_DEVICES] = json.dumps({"default": home_device(), "storages": devices}).encode()
    stream = _Counting(file)
    archive = _Zip(stream, "w")  # type: ignore[call-overload]
    for name, data in records.items():
        _add(archive, stream.count, name, len(data), [data])
    for storage in content.storages:
        _add(archive, stream.count, f"data/{storage.key}", storage.nbytes, storage.chunks())
    archive.close()  # not after a failure, when the directory would make it look whole


def _add(archive: zipfile.ZipFile, start: int, name: str, nbytes: int, chunks: Iterable[Any]) -> None:
    info, is_large = zipfile.ZipInfo(f"archive/{name}"), nbytes > zipfile.ZIP64_LIMIT
    info.flag_bits, info.extra = 0x08, _PADDING + bytes(2)  # the sizes follow the data
    padding = -(start + len(info.FileHeader(is_large))) % ALIGNMENT
    info.extra = _PADDING + struct.pack("<H", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=is_large) as record:
        for chunk in chunks:
            record.write(chunk)
    info.extra = b""  # the directory at the end needs no padding


class Archive:
    """An open checkpoint, whose sizes have been checked against the file's."""

    def __init__(self, file: IO[bytes], nbytes: int) -> None:
        file.seek(0, os.SEEK_END)
        start = file.tell() - nbytes
        if not zipfile.is_zipfile(file):
            raise ValueError("it starts as a zip archive, but its end is missing, so it is truncated")
        self._zip = _Zip(file)
        entries = self._zip.infolist()
        if entries and min(entry.header_offset for entry in entries) > start:
            raise ValueError(
                "it is damaged, or holds several zip archives. Give each checkpoint a file of its own, or save them "
                "with _use_new_zipfile_serialization=False"
            )
        pickles = [x.filename for x in entries if x.filename.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive, but not a PyTorch checkpoint: it has no data.pkl")
        if sum(entry.file_size for entry in entries) > MAX_GROWTH * nbytes:
            raise ValueError(f"its entries claim far more than its {nbytes} bytes can hold")
        folder, self._nbytes = pickles[0].removesuffix("data.pkl"), nbytes
        self._records = {x.filename.removeprefix(folder): x for x in entries if x.filename.startswith(folder)}
        for entry in entries:
            if not entry.CRC:  # PyTorch can be told to compute none
                del entry.CRC
        if "constants.pkl" in self._records:
            raise ValueError("it is a TorchScript program. Save the model's state_dict() instead")

    def read(self, name: str, default: bytes = b"") -> bytes:
        """A record that is not a storage."""
        if name not in self._records:
            return default
        if (size := self._records[name].file_size) > max(MAX_PICKLE_GROWTH * self._nbytes, 1 << 20):
            raise ValueError(f"its {name} claims far more than the file's {self._nbytes} bytes can hold")
        with self._zip.open(self._records[name]) as record:
            return record.read(size)

    def _open_storage(self, key: str, nbytes: int) -> IO[bytes]:
        entry = self._records.get(f"data/{key}")
        if entry is None or entry.file_size != nbytes:
            raise ValueError(f"the storage {key} should have {nbytes} bytes, but has {entry.file_size if entry else 0}")
        return self._zip.open(entry)

    def load(self, reader: Reader, unpickle: Unpickle) -> Any:
        if (order := self.read("byteorder", b"little")) not in (b"little", b"big"):
            raise ValueError("its byte order is neither little nor big")
        devices = json.loads(self.read(_DEVICES, b'{"default": "cpu", "storages": {}}'))
        reader.swaps_bytes, reader.placement.home = order == b"big", devices["default"]

        def storage(pid: Any) -> Any:
            if type(pid) is not tuple or len(pid) != 5 or pid[0] != "storage" or type(pid[2]) is not str:
                raise ValueError("its pickle refers to something that is no storage")
            _, kind, key, location, length = pid
            location = devices["storages"].get(key, location)
            return reader.storage(kind, key, location, length, lambda nbytes: self._open_storage(key, nbytes))

        return unpickle(self.read("data.pkl"), storage)
