"""The formats of PyTorch before 1.6: pickles followed by storages, and the tar archives of its first releases."""

from __future__ import annotations

import pickle
import struct
import tarfile
from typing import IO, Any

from lazygrad.serialization import names, rebuilding
from lazygrad.serialization.pickling import Pickled
from lazygrad.serialization.restricted import RestrictedUnpickler
from lazygrad.serialization.scanning import Global, Scan, Slice, scan
from lazygrad.serialization.storages import LoadedStorage, Reader, Source, StorageType, Unpickle
from lazygrad.serialization.unpickling import refuse_missing
from lazygrad.serialization.windows import MAX_DIMENSIONS, Window

_MAGIC_NUMBER, _VERSION = 0x1950A86A20F9469CFC6C, 1001
MAGIC = pickle.dumps(_MAGIC_NUMBER, 2)[2:-1]
ID_SUFFIX = (None,)  # of a storage's persistent id: it is no part of another
_SYSTEM = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}


def write(content: Pickled, protocol: int, file: IO[bytes]) -> None:
    for header in (_MAGIC_NUMBER, _VERSION, _SYSTEM):
        file.write(pickle.dumps(header, protocol))
    file.write(content.data)
    file.write(pickle.dumps([storage.key for storage in content.storages], protocol))
    for storage in content.storages:
        file.write(struct.pack("<q", storage.length))
        for chunk in storage.chunks():
            file.write(chunk)


def _next_pickle(part: Slice) -> tuple[bytes, Scan]:
    start = part.position
    try:
        found = scan(part)
    except ValueError:
        if part.position >= part.end:
            raise ValueError("it is truncated inside a pickle") from None
        raise
    return Slice(part.file, start, part.position).read(), found


def _next_value(part: Slice) -> Any:
    """The value of the next pickle, which must hold plain data only."""
    return RestrictedUnpickler(_next_pickle(part)[0], lambda pid: None).load()


def _next_numbers(part: Slice, count: int) -> tuple[int, ...]:
    if len(data := part.read(8 * count)) < 8 * count:
        raise ValueError("it is truncated")
    return struct.unpack(f"<{count}q", data)


def _next_storage(part: Slice, kind: Any) -> tuple[int, Source]:
    """The length and the source of the next storage. `part` moves past its bytes."""
    (length,), start = _next_numbers(part, 1), part.position
    size = length * kind.dtype.itemsize
    if not 0 <= size <= part.end - start:
        raise ValueError("it is truncated inside a tensor")
    part.position += size

    def source(nbytes: int) -> Any:
        if nbytes != size:
            raise ValueError(f"a storage should have {nbytes} bytes, but has {size}")
        return Slice(part.file, start, start + size)

    return length, source


class _Part(LoadedStorage):
    """A storage that is a stretch of another, as before PyTorch 1.0."""

    def __init__(self, whole: LoadedStorage, offset: Any, length: Any) -> None:
        if type(whole) is not LoadedStorage:
            raise ValueError("it has a part of something that is no whole storage")
        self.whole, self.dtype, self.stretch = whole, whole.dtype, Window.checked(offset, (length,), (1,))

    def filled(self) -> Any:
        raise NotImplementedError("a storage that is a part of another can be used only through its tensors")

    def tensor(self, window: Window, dtype: Any) -> Any:
        if window.end > self.stretch.shape[0]:
            raise ValueError(f"a tensor of shape {window.shape} does not fit in its storage")
        return self.whole.tensor(window._replace(offset=window.offset + self.stretch.offset), dtype)


def _storage_types(pids: list[Any]) -> dict[str, StorageType]:
    """The type of each storage, by key. They lie back to back with lengths in elements, so this is needed first."""
    kinds = {}
    for pid in pids:
        if type(pid) is tuple and len(pid) == 6 and pid[0] == "storage" and type(pid[1]) is Global:
            if not isinstance(kind := names.find(*pid[1]), StorageType):
                refuse_missing(".".join(pid[1]))
            kinds[pid[2] if type(pid[2]) is str else ""] = kind
    return kinds


def scan_globals(part: Slice) -> set[Global]:
    return [_next_pickle(part) for _ in range(4)][-1][1].globals


def load(part: Slice, reader: Reader, unpickle: Unpickle) -> Any:
    """Read a checkpoint, and leave `part` at its end, since a stream may hold several."""
    _, version, _ = (_next_value(part) for _ in range(3))
    if version != _VERSION:
        raise ValueError("it is in an unknown version of PyTorch's old format")
    data, found = _next_pickle(part)
    kinds, keys = _storage_types(found.persistent_ids), _next_value(part)
    if type(keys) is not list or not all(type(key) is str and key in kinds for key in keys):
        raise ValueError("it lists a storage that its pickle does not describe")
    sources = {key: _next_storage(part, kinds[key])[1] for key in keys}

    def persistent_load(pid: Any) -> Any:
        if type(pid) is tuple and len(pid) == 4 and pid[0] == "module":  # a class, with its source code
            return pid[1]
        if type(pid) is not tuple or len(pid) != 6 or pid[0] != "storage" or pid[2] not in sources:
            raise ValueError("its pickle refers to something that is no storage")
        _, kind, key, location, length, stretch = pid
        storage = reader.storage(kind, key, location, length, sources[key])
        return storage if stretch is None else _Part(storage, stretch[1], stretch[2])

    return unpickle(data, persistent_load)


def load_tar(file: IO[bytes], size: int, reader: Reader, unpickle: Unpickle) -> Any:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        parts = {x.name: Slice(file, x.offset_data, min(x.offset_data + x.size, size)) for x in tar}
    if not parts.keys() >= {"storages", "tensors", "pickle"}:
        raise ValueError("it is a tar archive, but not a PyTorch checkpoint. Unpack it first")
    made: dict[Any, Any] = {}
    part = parts["storages"]
    for _ in range(_next_value(part)):
        key, location, kind = _next_value(part)
        made[_key(key)] = reader.storage(kind, key, location, *_next_storage(part, kind))
    for key, whole, offset, length in _next_value(part):
        made[_key(key)] = _Part(made[_key(whole)], offset, length)
    part = parts["tensors"]
    for _ in range(_next_value(part)):
        key, storage, _ = _next_value(part)
        rank = min(_next_numbers(part, 1)[0] & 0xFFFFFFFF, MAX_DIMENSIONS + 1)
        shape, strides, (offset,) = (_next_numbers(part, count) for count in (rank, rank, 1))
        made[_key(key)] = rebuilding._rebuild_tensor(made[_key(storage)], offset, shape, strides)
    return unpickle(parts["pickle"].read(), lambda pid: pid[0] if type(pid) is tuple else made[int(pid)])


def _key(key: Any) -> int:
    if type(key) is not int:
        raise ValueError(f"it names a storage or a tensor by a {type(key).__name__}")
    return key
