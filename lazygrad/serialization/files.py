"""`save` and `load`: replacing a file in one step, and telling formats apart by their content."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.serialization import checkpoint, drafts, native
from lazygrad.serialization.placement import Placement

File = str | os.PathLike[str] | IO[bytes]

_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    b"\x80": "it is a bare pickle, or a checkpoint from before PyTorch 1.6. Save it again with a newer PyTorch",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x93NUMPY": "it is a NumPy file. Read it with numpy.load",
    b"<": "it looks like a web page, so a download may have failed",
}


class UnreadableFileError(RuntimeError, pickle.UnpicklingError):
    """It has both of the classes that programs catch around PyTorch's `load`."""


def save(
    obj: Any,
    f: File,
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Store tensors, arrays, numbers and strings, nested in lists, tuples, sets and dicts.

    A file at a path is replaced in one step: whatever happens, it holds either the old state or the new.
    """
    if not _use_new_zipfile_serialization:
        raise NotImplementedError("save: `_use_new_zipfile_serialization=False` is not supported")
    if pickle_module is not None or pickle_protocol is not None:
        raise NotImplementedError("save: `pickle_module` and `pickle_protocol` do not apply to a safetensors file")
    arrays, metadata = native.flatten(obj)
    if not isinstance(f, str | os.PathLike):
        f.write(safetensors.numpy.save(arrays, metadata))
    elif os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device must not be replaced
        Path(f).write_bytes(safetensors.numpy.save(arrays, metadata))
    else:
        _replace(Path(f).resolve(), arrays, metadata)


def _replace(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    if not path.parent.is_dir():
        raise RuntimeError(f"Cannot save {path}: Parent directory {path.parent} does not exist.")
    try:
        with drafts.drafting(path.parent) as folder:
            (draft := folder / path.name).touch()
            permissions = (path if path.exists() else draft).stat().st_mode
            safetensors.numpy.save_file(arrays, draft, metadata)
            draft.chmod(permissions)
    except (OSError, safetensors.SafetensorError) as error:
        raise RuntimeError(f"Cannot save {path}: {error}") from error


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read a file of `save`, a plain safetensors file, or a PyTorch zip checkpoint.

    It never runs code from the file, whatever `weights_only` says.
    """
    if pickle_module is not None:
        raise NotImplementedError("load: `pickle_module` is not supported, since it could run code from the file")
    placement = Placement(map_location)
    if isinstance(f, str | os.PathLike):
        return _load(os.fspath(f), os.fspath(f), placement)
    with tempfile.NamedTemporaryFile() as copy:  # safetensors gives the metadata of paths only
        shutil.copyfileobj(f, copy)
        copy.flush()
        return _load(copy.name, getattr(f, "name", "the stream"), placement)


def _load(path: str, name: str, placement: Placement) -> Any:
    with open(path, "rb") as file:
        start, size = file.read(32), os.fstat(file.fileno()).st_size
    try:
        if start.startswith(b"PK\x03\x04"):
            return checkpoint.load(path, placement)
        _check_safetensors(start, size)
        return native.load(path, placement)
    except (OutOfMemoryError, MemoryError):
        raise
    except RecursionError:
        raise UnreadableFileError(f"Cannot load {name}: it is nested too deeply.") from None
    except Exception as error:  # a damaged file can fail in any way
        reason = error if type(error) is ValueError else f"it is damaged or truncated ({type(error).__name__}: {error})"
        raise UnreadableFileError(f"Cannot load {name}: {str(reason).rstrip('.')}.") from error


def _check_safetensors(start: bytes, size: int) -> None:
    """Such a file starts with the length of a JSON header, in eight bytes."""
    if size <= 8:
        raise ValueError(f"it is truncated, to {size} bytes" if size else "it is empty")
    if start[8:9] != b"{":
        known = [reason for magic, reason in _FOREIGN.items() if start.startswith(magic)]
        raise ValueError(known[0] if known else "it is neither a safetensors file nor a PyTorch checkpoint")
    header = int.from_bytes(start[:8], "little")
    if header > size - 8:
        raise ValueError(f"it is truncated: its header should have {header} bytes, and the whole file has {size}")
