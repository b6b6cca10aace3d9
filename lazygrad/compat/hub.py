"""The part of `torch.hub` that fetches weights, into the folder where PyTorch keeps them."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlparse
from urllib.request import urlopen

from lazygrad import drafts
from lazygrad.serialization import load

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_folders: list[str] = []


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    return _folders[-1] if _folders else os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    _folders[:] = [os.path.expanduser(d)]


def download_url_to_file(url: str, dst: str, hash_prefix: str | None = None, progress: bool = True) -> None:
    """The file appears only when it is whole, and has the SHA-256 that was asked for."""
    target = Path(dst).expanduser()
    with drafts.drafting(target.parent) as folder:
        with urlopen(url) as response, (folder / target.name).open("w+b") as file:
            shutil.copyfileobj(response, file)
            if getattr(response, "length", None):
                raise RuntimeError(f"{url} ended {response.length} bytes early")
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if hash_prefix is not None and not digest.startswith(hash_prefix):
            raise RuntimeError(f"invalid hash value: {url} has {digest}, and {hash_prefix} was expected")


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool | None = None,
) -> Any:
    path = Path(model_dir or Path(get_dir(), "checkpoints"), file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Downloading {url} to {path}", file=sys.stderr)
        match = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, str(path), match[1] if match else None)
    return load(path, map_location=map_location, weights_only=weights_only)


def __getattr__(name: str) -> Any:
    """Packages import the progress bar from here, and expect one even where tqdm is not installed."""
    if name != "tqdm":
        raise AttributeError(name)
    try:
        return importlib.import_module("tqdm").tqdm
    except ImportError:
        return lambda **options: contextlib.nullcontext(SimpleNamespace(update=lambda count: None))


load_url = load_state_dict_from_url
