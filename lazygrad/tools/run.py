"""`lazygrad run`: runs a PyTorch program as `python` would, with `torch` resolved to lazygrad."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from lazygrad.reports import reporting
from lazygrad.settings import settings
from lazygrad.tools.ending import errors_in_one_line


def add_parser(subparsers: Any) -> None:
    summary = "run a PyTorch program on lazygrad"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description="Run a PyTorch program, and the packages that it imports, with torch resolved to lazygrad. Tensors "
        'start on the CPU, and "cuda" names the GPU backend that is chosen.',
        usage="%(prog)s [options] [-m] script [arguments ...]",
        allow_abbrev=False,
    )
    parser.add_argument("--dump", metavar="DIR", type=Path, help="write each kernel, graph and schedule there")
    parser.add_argument("--report", metavar="FILE", help="write an HTML page about the plans that ran")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    # One list, since argparse would drop a "--" that follows a separate argument for the script.
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script", help="the Python file and its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from lazygrad.compat.finder import install

    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        sys.exit("lazygrad run: name a script, or a module after -m")
    if not options.module and not os.path.exists(program[0]):
        sys.exit(f"lazygrad run: there is no file {program[0]}")
    if options.dump is not None:
        _dump_to(options.dump.expanduser().absolute())
    install()
    sys.argv = program
    try:
        with _report(options.report):
            _execute(_module(program[0]) if options.module else _script(program[0]))
    except BaseException:
        _hide_our_frames()
        raise


def _dump_to(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"lazygrad run: --dump needs a folder, and {folder} cannot be one: {error.strerror}")
    settings.dump, os.environ["LAZYGRAD_DUMP"] = folder, str(folder)


def _report(name: str | None) -> contextlib.ExitStack:
    """A context that writes the report, if one was asked for. Each rank of a job has a page of its own."""
    stack = contextlib.ExitStack()
    if name is not None:
        path, rank = Path(name), os.environ.get("RANK", "0")
        with errors_in_one_line("run"):
            stack.enter_context(reporting(path if rank == "0" else path.with_stem(f"{path.stem}-{rank}")))
    return stack


def _search_first(folder: str) -> None:
    """Put a folder first on `sys.path`, in place of the one that Python put there for the `lazygrad` command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _script(path: str) -> ModuleType:
    """The main module for a file, or for a folder or zip file that has a `__main__.py`."""
    full = os.path.abspath(path)
    if (importer := pkgutil.get_importer(full)) is not None:
        _search_first(full)
        if (spec := importer.find_spec("__main__")) is None:
            sys.exit(f"lazygrad run: {path} has no __main__.py")
        return importlib.util.module_from_spec(spec)
    _search_first(os.path.dirname(os.path.realpath(path)))
    main = ModuleType("__main__")
    main.__file__, main.__loader__ = full, importlib.machinery.SourceFileLoader("__main__", full)
    return main


def _module(name: str) -> ModuleType:
    _search_first(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one that the package itself imports
            raise
        spec = None
    if spec is None or not hasattr(spec.loader, "get_code"):
        sys.exit(f"lazygrad run: there is no module {name} to run")
    sys.argv[0] = spec.origin or name
    return importlib.util.module_from_spec(spec)


def _execute(main: Any) -> None:
    """Run a module as `__main__`. Unlike under `runpy`, it stays that afterwards, for threads and exit handlers."""
    if main.__spec__ is None:  # as Python does for a script, this leaves no cached bytecode
        code = compile(main.__loader__.get_data(main.__file__), main.__file__, "exec", dont_inherit=True)
    else:
        code = main.__loader__.get_code(main.__name__)
    main.__name__, main.__builtins__ = "__main__", builtins
    sys.modules["__main__"] = main
    exec(code, vars(main))


def _hide_our_frames() -> None:
    """Start the traceback in the program. Python still reports it, so that Ctrl-C ends the process by its signal."""
    report = sys.excepthook

    def report_from_the_program(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        entry = trace
        while entry is not None:
            if entry.tb_frame.f_globals is globals():
                trace = entry.tb_next
            entry = entry.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_from_the_program
