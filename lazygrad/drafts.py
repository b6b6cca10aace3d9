"""Replaces files in one step. They are written in a *draft*, a hidden folder beside them, and moved once whole."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_DRAFT, _READY = ".lazygrad-draft-", ".lazygrad-ready-"
_REPLACED = ".lazygrad-replaced"  # in a draft: copies of the files that it replaces
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def drafting(folder: Path, durable: bool = True) -> Iterator[Path]:
    """An empty folder to write in. Its files replace those of `folder` if the block ends well: all, or none.

    `durable=False` is for a cache. It spares the wait for the disk, and leaves `remove_abandoned` to the caller.
    """
    if durable:
        _remove_abandoned_hourly(folder.absolute(), int(time.time() // _ABANDONED_SECONDS))
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as name:
        yield (draft := Path(name))
        paths = list(draft.iterdir())
        for path in paths:
            if durable:
                _write_through(path)
            if (folder / path.name).is_dir():
                raise IsADirectoryError(f"{folder / path.name} is a folder")
        if len(paths) == 1:
            os.replace(paths[0], folder / paths[0].name)
        else:
            _move_together(draft, folder)


def _move_together(draft: Path, folder: Path) -> None:
    """Move all the files of a draft. That cannot be done in one step, so the draft is first renamed as ready.

    Should the process be killed then, `finish` moves the rest. After an error, those that were moved are taken back.
    The last file never needs that, so its old version is not copied. A model's weights sort last.
    """
    finish(folder)
    *others, last = sorted(os.listdir(draft))
    (draft / _REPLACED).mkdir()
    for name in others:
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(folder / name, draft / _REPLACED / name, follow_symlinks=False)
    ready = draft.rename(folder / f"{_READY}{time.time_ns()}-{draft.name.removeprefix(_DRAFT)}")
    try:
        finish(folder)
    except BaseException:
        if (ready / last).exists():
            ready.rename(draft)
            for name in set(others).difference(os.listdir(draft)):
                if os.path.lexists(old := draft / _REPLACED / name):
                    old.replace(folder / name)
                else:
                    (folder / name).unlink()
        raise


def finish(folder: Path) -> None:
    """Move in the files of the drafts that are ready, oldest first. Another process may be doing the same."""
    for ready in sorted(folder.glob(f"{_READY}*")):
        if ready.is_symlink():  # a folder from a stranger must not make files move out of another
            continue
        with contextlib.suppress(FileNotFoundError):
            for name in sorted({*os.listdir(ready)} - {_REPLACED}):
                with contextlib.suppress(FileNotFoundError):
                    (ready / name).replace(folder / name)
        shutil.rmtree(ready, ignore_errors=True)


def _write_through(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@functools.lru_cache(maxsize=64)
def _remove_abandoned_hourly(folder: Path, hour: int) -> None:
    remove_abandoned(folder)  # only once an hour, since a folder may have very many files


def remove_abandoned(folder: Path) -> None:
    """Delete the drafts that killed processes have left. A recent one may be a living process's, and stays."""
    for draft in folder.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in [draft, *draft.iterdir()]) > _ABANDONED_SECONDS:
                shutil.rmtree(draft)
