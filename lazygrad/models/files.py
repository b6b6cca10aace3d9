"""A model's folder: finding it on disk or on the hub, reading its JSON, and replacing its files safely."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

from lazygrad import drafts
from lazygrad.runtime.extras import install_command

Location = str | os.PathLike[str]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
MAX_DEPTH = 100  # of JSON


def require(module: str, purpose: str) -> Any:
    """Import a module of the `llm` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}, of the llm extra: {install_command('llm')}") from error


def fetch(source: Location, names: list[str], revision: str | None) -> Path:
    """The folder of a model. For a name on the hub, those of the named files that it has are downloaded into it."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to a name on the hub, but {source} is a folder")
        drafts.finish(path)
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file. Name the model's folder")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {source}")
    hub = require("huggingface_hub", f"{source} is not a folder, and downloading it")
    try:
        return Path(hub.snapshot_download(source, revision=revision, allow_patterns=names))
    except Exception as error:  # the client's errors share no base class
        raise OSError(f"{source} is not a folder, and cannot be downloaded from the hub: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if _depth(content) > MAX_DEPTH:
        raise ValueError(f"{path} is nested too deeply")
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def _depth(content: Any) -> int:
    depth, level = 0, [content]
    while level := [y for x in level if isinstance(x, dict | list) for y in (x.values() if isinstance(x, dict) else x)]:
        depth += 1
    return depth


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def drafting(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """An empty folder to write in. Its files replace those of `folder` only once all of them are on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    return drafts.drafting(folder)
