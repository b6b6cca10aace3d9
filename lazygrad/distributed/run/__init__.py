"""`torchrun`: starts this host's ranks of a job, and watches them."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from lazygrad.distributed.run.agent import run
from lazygrad.distributed.run.options import get_args_parser, parse_args
from lazygrad.distributed.run.workers import ChildFailedError, SignalException
from lazygrad.runtime.distributed.errors import DistError

__all__ = ["ChildFailedError", "SignalException", "get_args_parser", "main", "parse_args", "run"]


def main(args: Sequence[str] | None = None) -> None:
    run_as_command(parse_args(args), "torchrun")


def run_as_command(options: object, name: str) -> None:
    """Run a job, and end without a traceback if it fails: the rank that failed has printed its own."""
    try:
        run(options)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except (ChildFailedError, DistError, ValueError, NotImplementedError, OSError) as error:
        sys.exit(f"{name}: {error}")
