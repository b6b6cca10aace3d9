"""Reads the command line, and hands it to a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import lazygrad
from lazygrad.settings import settings
from lazygrad.tools import cache, demo, devices, launch, run

SUBCOMMANDS = [demo, run, devices, cache, launch]  # each adds its parser, whose default for `run` takes the options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> None:
    if settings.problem is not None:
        sys.exit(f"lazygrad: {settings.problem}")
    parser = _Parser(prog="lazygrad", description="The tools of the lazygrad tensor compiler.")
    parser.add_argument("--version", action="version", version=f"lazygrad {lazygrad.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    options = parser.parse_args(arguments)
    options.run(options)
