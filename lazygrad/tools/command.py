"""Reads the command line, and hands it to a subcommand."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from lazygrad.tools import launch

SUBCOMMANDS = [launch]  # each adds its parser, whose default for `run` takes the options


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lazygrad", description="The tools of the lazygrad tensor compiler.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    options = parser.parse_args(arguments)
    options.run(options)
