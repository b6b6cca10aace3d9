"""`lazygrad devices`: what each backend finds or why it cannot start, and which device is the default."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

from lazygrad.graph.registry import BACKENDS
from lazygrad.runtime import backends
from lazygrad.settings import settings
from lazygrad.tools.ending import errors_in_one_line


def add_parser(subparsers: Any) -> None:
    summary = "list the devices, the one that is chosen, and why other backends cannot start"
    subparsers.add_parser("devices", help=summary, description=f"{summary.capitalize()}.").set_defaults(run=run)


@errors_in_one_line("devices")
def run(options: argparse.Namespace) -> None:
    for backend in BACKENDS:
        print(backend, flush=True)  # first, so that a driver that hangs or crashes is known by name
        for line in _findings(backend):
            print(f"  {line}")
    print(f"\nDefault device: {_choice()}")


def _findings(backend: str) -> Iterator[str]:
    try:
        problems = backends.problems(backend)
    except RuntimeError as error:  # one of its settings is wrong
        yield f"Not available: {error}"
        return
    for name in backends.device_names(backend) if backends.can_start(backend) else []:
        try:
            yield f"{name:<9} {backends.open_device(name).describe()}"
        except RuntimeError as error:
            yield f"{name:<9} Not available: {error}"
    for problem in problems:
        yield from filter(None, [f"Not available: {problem.reason}.", problem.remedy])


def _choice() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # the list has said why a GPU is passed over
            name = backends.open_device(backends.default_device_name()).name
    except RuntimeError as error:
        return f"none. {error}"
    if settings.backend is not None:
        return f"{name}, as LAZYGRAD_BACKEND={settings.backend} asks."
    return f"{name}, the first there is of the GPUs above and the CPU. LAZYGRAD_BACKEND chooses another."
