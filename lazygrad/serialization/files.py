"""`save` and `load`: replacing a file in one step, and telling formats apart by their content."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import pickle
import secrets
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import safetensors

from lazygrad import drafts
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.runtime.process import interrupt
from lazygrad.serialization import archive, legacy, native, rebuilding
from lazygrad.serialization.allowlist import Allowlist
from lazygrad.serialization.pickling import pickled
from lazygrad.serialization.placement import Placement
from lazygrad.serialization.restricted import RestrictedUnpickler, find_safe, modern_name
from lazygrad.serialization.scanning import Slice, scan
from lazygrad.serialization.storages import Reader, Unpickle
from lazygrad.serialization.unpickling import Unpickler

File = str | os.PathLike[str] | IO[bytes]

DEFAULT_PROTOCOL = 2
_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    b"\x80": "it is a bare pickle, not a checkpoint, or it is truncated. If you trust it, read it with pickle.load",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x93NUMPY": "it is a NumPy file. Read it with numpy.load",
    b"<": "it looks like a web page, so a download may have failed",
}
_DAMAGE = (pickle.UnpicklingError, EOFError, zipfile.BadZipFile, tarfile.TarError, safetensors.SafetensorError)


class UnreadableFileError(RuntimeError, pickle.UnpicklingError):
    """A file cannot be loaded. It has both of the classes that programs catch around PyTorch's `load`."""


class EndOfFileError(UnreadableFileError, EOFError):
    """Nothing is left to read, which ends a loop over the checkpoints in one stream."""


def save(
    obj: Any,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Store an object in PyTorch's format, or as safetensors if the name ends in `.safetensors`.

    A file at a path is replaced in one step: whatever happens, it holds either the old state or the new. One that
    the program has open for writing is overwritten instead, from a complete draft.
    """
    if not (isinstance(f, str | os.PathLike) or hasattr(f, "write")):
        raise AttributeError(f"save: expected a path or a file as the second argument, not {type(f).__name__}")
    if str(_name_of(f)).endswith(".safetensors"):
        write = native.writer(obj)
    elif _use_new_zipfile_serialization:
        write = _opening(functools.partial(archive.write, pickled(obj, pickle_module, pickle_protocol)))
    else:
        content = pickled(obj, pickle_module, pickle_protocol, legacy.ID_SUFFIX)
        write = _opening(functools.partial(legacy.write, content, pickle_protocol))
    if isinstance(f, str | os.PathLike):
        _write_to(Path(f), write)
    else:
        write(f)
        if hasattr(f, "flush"):
            f.flush()


def _opening(write: Callable[[IO[bytes]], None]) -> Callable[[Path | IO[bytes]], None]:
    def write_anywhere(target: Path | IO[bytes]) -> None:
        with target.open("wb") if isinstance(target, Path) else contextlib.nullcontext(target) as file:
            write(file)

    return write_anywhere


def _write_to(path: Path, write: Callable[[Path], None]) -> None:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            write(path)
            return
        path = path.resolve()
        if path.exists() and _is_open_for_writing(path.stat()):
            _overwrite(path, write)
            return
        if not path.parent.is_dir():
            raise RuntimeError(f"Cannot save {path}: Parent directory {path.parent} does not exist.")
        with drafts.drafting(path.parent) as folder:
            (draft := folder / path.name).touch()
            permissions = (path if path.exists() else draft).stat().st_mode
            write(draft)
            draft.chmod(permissions)
    except (OSError, safetensors.SafetensorError) as error:
        raise RuntimeError(f"Cannot save {path}: {error}") from error


def _overwrite(path: Path, write: Callable[[Path], None]) -> None:
    """Write a draft, and copy it into the file with signals held back. If that copy fails, the draft stays."""
    with drafts.drafting(path.parent) as folder:
        (draft := folder / f"{path.stem}.{secrets.token_hex(4)}{path.suffix}").touch()
        write(draft)
    draft = path.with_name(draft.name)
    try:
        interrupt.hold()
        shutil.copyfile(draft, path)
        draft.unlink()
    except OSError as error:
        raise OSError(f"{error}. What was to be saved is whole in {draft}") from error
    finally:
        interrupt.resume()


def _is_open_for_writing(file: os.stat_result) -> bool:
    """As a `NamedTemporaryFile` is. That handle would go on showing the old contents if the file were replaced."""
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if os.path.samestat(os.fstat(descriptor), file) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                return True
    return False


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read a checkpoint of PyTorch's or lazygrad's, or a safetensors file.

    Only `weights_only=False` lets the file run code, which objects other than tensors and plain data need.
    """
    if weights_only and pickle_module is not None:
        raise RuntimeError("load: weights_only=True cannot be kept with a pickle_module")
    is_forced = os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    trusted = weights_only is not None and not weights_only and not is_forced
    placement = Placement(map_location)

    def unpickle(data: bytes, persistent_load: Callable[[Any], Any]) -> Any:
        if trusted:
            return Unpickler(data, persistent_load, pickle_module, **pickle_load_args).load()
        return RestrictedUnpickler(data, persistent_load, **pickle_load_args).load()

    outer = rebuilding.placement.set(placement)
    try:
        with _opened(f) as part, _explained(f, trusted):
            if part.position >= part.end:
                raise EndOfFileError(f"Cannot load {_name_of(f)}: it is empty.")
            reader = Reader(placement, part.end - part.position, trusted)
            loaded = _load(f, part, reader, unpickle)
            reader.finish()
            return loaded
    finally:
        rebuilding.placement.reset(outer)


def _load(f: File, part: Slice, reader: Reader, unpickle: Unpickle) -> Any:
    start, size = _start_of(part), part.end - part.position
    if start.startswith(archive.MAGIC):
        part.position = part.end
        return archive.Archive(part.file, size).load(reader, unpickle)
    if legacy.MAGIC in start[:32]:
        return legacy.load(part, reader, unpickle)
    if start[257:262] == b"ustar" and start[8:9] != b"{":
        part.file.seek(part.position)
        return legacy.load_tar(part.file, part.end, reader, unpickle)
    _check_safetensors(start, size)
    if isinstance(f, str | os.PathLike) and os.path.isfile(f):
        return native.load(os.fspath(f), reader, unpickle)
    with tempfile.NamedTemporaryFile() as copy:  # safetensors gives the metadata of paths only
        shutil.copyfileobj(part, copy)
        copy.flush()
        return native.load(copy.name, reader, unpickle)


def get_unsafe_globals_in_checkpoint(f: File) -> list[str]:
    """The names in a checkpoint that `load` would refuse by default, found without unpickling it."""
    with _opened(f) as part:
        start = _start_of(part)
        if not (start.startswith(archive.MAGIC) or legacy.MAGIC in start[:32]):
            raise ValueError(f"{_name_of(f)} is not a checkpoint in PyTorch's format")
        with _explained(f, trusted=False):
            if start.startswith(archive.MAGIC):
                used = scan(io.BytesIO(archive.Archive(part.file, part.end - part.position).read("data.pkl"))).globals
            else:
                used = legacy.scan_globals(part)
    allowlist = Allowlist()
    return sorted({".".join(name) for x in used if find_safe(*(name := modern_name(*x)), allowlist) is None})


@contextlib.contextmanager
def _opened(f: File) -> Iterator[Slice]:
    """The rest of the file. A stream is left where the reader stopped."""
    with contextlib.ExitStack() as stack:
        if isinstance(f, io.TextIOBase) or not (isinstance(f, str | os.PathLike) or hasattr(f, "read")):
            raise TypeError(f"load: expected a path or a file in binary mode, not {type(f).__name__}")
        file = stack.enter_context(open(f, "rb")) if isinstance(f, str | os.PathLike) else f
        if not (hasattr(file, "seekable") and file.seekable()):
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        start = file.tell()
        file.seek(0, os.SEEK_END)
        yield (part := Slice(file, start, file.tell()))
        file.seek(part.position)


def _start_of(part: Slice) -> bytes:
    return Slice(part.file, part.position, part.end).read(512)


def _name_of(f: File) -> str:
    return os.fspath(f) if isinstance(f, str | os.PathLike) else getattr(f, "name", "the stream")


@contextlib.contextmanager
def _explained(f: File, trusted: bool) -> Iterator[None]:
    """Turn a reader's errors into UnreadableFileError. Those of code that a trusted file runs stay as they are."""
    try:
        yield
    except (OutOfMemoryError, MemoryError, EndOfFileError):
        raise
    except RecursionError:
        raise UnreadableFileError(f"Cannot load {_name_of(f)}: it is nested too deeply.") from None
    except Exception as error:  # a damaged file can fail in any way
        if trusted and type(error) is not ValueError and not isinstance(error, _DAMAGE):
            raise
        reason = error if type(error) is ValueError else f"it is damaged or truncated ({type(error).__name__}: {error})"
        raise UnreadableFileError(f"Cannot load {_name_of(f)}: {str(reason).rstrip('.')}.") from error


def _check_safetensors(start: bytes, size: int) -> None:
    """Raise unless the file starts as safetensors do: with the length of a JSON header, in eight bytes."""
    if size <= 8:
        raise ValueError(f"it is truncated, to {size} bytes")
    if start[8:9] != b"{":
        known = [reason for magic, reason in _FOREIGN.items() if start.startswith(magic)]
        raise ValueError(known[0] if known else "it is neither a safetensors file nor a PyTorch checkpoint")
    header = int.from_bytes(start[:8], "little")
    if header > size - 8:
        raise ValueError(f"it is truncated: its header should have {header} bytes, and the whole file has {size}")
