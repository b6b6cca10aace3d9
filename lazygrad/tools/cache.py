"""`lazygrad cache`: where compiled kernels are kept, how much room they take, and removing them."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lazygrad import drafts
from lazygrad.runtime.cache import disk_cache
from lazygrad.runtime.memory import format_bytes
from lazygrad.tools.ending import errors_in_one_line


def add_parser(subparsers: Any) -> None:
    summary = "show the folder and size of the kernel cache, or clear it"
    parser = subparsers.add_parser("cache", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument(
        "action",
        nargs="?",
        choices=["size", "clear"],
        default="size",
        help="clear removes the files that lazygrad wrote, and no others (default: size)",
    )
    parser.set_defaults(run=run)


@errors_in_one_line("cache")
def run(options: argparse.Namespace) -> None:
    cache = disk_cache()
    files = cache.own_files()
    amount = _amount(files)
    if options.action == "clear":
        for path in files:
            path.unlink(missing_ok=True)
        drafts.remove_abandoned(cache.folder)
        print(f"Removed {amount} from {cache.folder}")
    else:
        print(f"Folder: {cache.folder}")
        print(f"Size:   {amount}, of at most {format_bytes(cache.limit)}")


def _amount(files: Sequence[Path]) -> str:
    nbytes = 0
    for path in files:
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting
            nbytes += path.stat().st_size
    return f"{format_bytes(nbytes)} in {len(files):,} {'entry' if len(files) == 1 else 'entries'}"
