"""Replaces several files of a folder: all of them, or none."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files take their places in `folder` if the block ends well."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
            new, old = Path(temporary, "new"), Path(temporary, "old")
            new.mkdir()
            old.mkdir()
            yield new
            _swap(new, folder, old)
    except OSError as error:
        raise RuntimeError(f"export: cannot write to {folder}: {error}") from error


def _swap(new: Path, folder: Path, old: Path) -> None:
    names = sorted(os.listdir(new))
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{name} is a folder")
        with (new / name).open("r+b") as file:
            os.fsync(file.fileno())
    try:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.replace(folder / name, old / name)
            os.replace(new / name, folder / name)
    except BaseException:
        for name in names:
            if os.path.lexists(old / name):
                os.replace(old / name, folder / name)
            elif not (new / name).exists():
                (folder / name).unlink()
        raise
