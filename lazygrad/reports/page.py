"""Puts the data, the style and the scripts into one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from lazygrad.reports.contents import Contents, PlanReport

_SCRIPTS = ("elements.js", "code.js", "graph.js", "charts.js", "details.js", "page.js")


def destination(path: str | os.PathLike[str]) -> Path:
    """The page's path, checked now so that a fault in it shows before the work that the page is about."""
    path = Path(path).absolute()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the page's file, such as report.html.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The page cannot be written, because there is no folder {path.parent}.")
    return path


def write_page(subjects: Sequence[PlanReport], path: Path, if_empty: str) -> None:
    """Write the page. Users' text is only in its data, which the scripts put into text nodes, so it cannot run."""
    data = Contents().of(subjects) | {"empty": if_empty}
    script = "\n".join(map(_asset, _SCRIPTS))
    text = string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # or a name could end the element
    )
    path.write_text(text, encoding="utf-8", newline="\n")


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
