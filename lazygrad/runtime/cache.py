"""Compiled kernels and plans on disk. Whatever goes wrong with the folder or an entry only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
from pathlib import Path

from lazygrad import drafts
from lazygrad.graph.registry import BACKENDS
from lazygrad.settings import settings

LIMIT_BYTES = 512 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The name of an entry, or of the source of a kernel that failed to compile.
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}|\w+-[0-9a-f]{{8}}\.({'|'.join(x.suffix for x in BACKENDS.values())})")


class DiskCache:
    """A folder with one file an entry: a checksum, then the binary. Many processes can share it."""

    def __init__(self, folder: Path, limit: int = LIMIT_BYTES) -> None:
        self.folder = folder
        self.limit = limit
        # How much may be written before the folder is measured again. That can take a second, so of the processes that
        # write little, only a share in proportion do it.
        self._room = secrets.randbelow(limit // 8 + 1)

    def read(self, key: str) -> bytes | None:
        path = self.folder / key
        try:
            self._make_private()
            if path.lstat().st_uid != os.geteuid():  # it was put there before the folder became private
                return None
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used entries go first
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return binary if checksum == _checksum(key, binary) else None

    def write(self, key: str, binary: bytes) -> None:
        self.write_file(key, _checksum(key, binary) + binary)

    def write_file(self, name: str, content: bytes) -> Path | None:
        """Put a file in the folder, whole or not at all, and return its path."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_private()
            with drafts.drafting(self.folder, durable=False) as draft:  # the checksum finds what a crash has damaged
                (draft / name).touch(0o600)
                (draft / name).write_bytes(content)
            self._room -= len(content)
            if self._room < 0:
                self._evict()
        except OSError:
            return None
        return self.folder / name

    def own_files(self) -> list[Path]:
        """The files that lazygrad wrote. The folder may be a link to one that holds other things too."""
        try:
            with os.scandir(self.folder) as found:
                return [Path(x) for x in found if _OWN_NAME.fullmatch(x.name) and x.is_file(follow_symlinks=False)]
        except FileNotFoundError:
            return []

    def _make_private(self) -> None:
        # Entries are machine code that this process will run, so nobody else may be able to write them.
        status = self.folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self.folder} belongs to another user")
        if status.st_mode & 0o077:
            self.folder.chmod(status.st_mode & 0o700)

    def _evict(self) -> None:
        self._room = self.limit // 8
        drafts.remove_abandoned(self.folder)
        files = []
        for path in self.own_files():
            with contextlib.suppress(OSError):  # another process may be evicting too
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, str(path)))
        total = self._room
        for _, size, name in sorted(files, reverse=True):
            total += size
            if total > self.limit:
                with contextlib.suppress(OSError):
                    os.unlink(name)


def disk_cache() -> DiskCache:
    """The cache in the folder that the settings name."""
    return _cache_under(settings.cache)


def cache_key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _cache_under(root: Path | None) -> DiskCache:
    if root is None:
        import platformdirs

        root = platformdirs.user_cache_path("lazygrad")
    # A folder of our own, so that eviction never meets the user's files.
    return DiskCache(root / "lazygrad-kernels")


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()
