"""Export for C and C++: a function's kernels as an object file, with a header and a file of weights."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lazygrad import drafts

MAX_THREADS = 1024


def export(
    fn: Callable[..., Any],
    example_inputs: Any,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    cpu: str = "host",
    threads: int = 1,
) -> None:
    """Write `name.o`, `name.h` and `name.weights`, with which a C or C++ program runs `fn` on the CPU.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Their shapes and dtypes are
    fixed in the code, and their values are not.
    """
    # These load LLVM, which importing lazygrad does not.
    from lazygrad.exporting import capture, cpus, header, layout, library, weights

    if not callable(fn):
        raise TypeError(f"export takes a function or a module, not {type(fn).__name__}")
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ValueError(f"export: the name must be a letter and up to 99 letters, digits or underscores, not {name!r}")
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"export: threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    destination, machine = Path(folder), cpus.choose(cpu, threads)
    model = capture.capture(fn, example_inputs)
    program = layout.lay_out(model, machine.target)
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with drafts.drafting(destination) as draft:
            (draft / f"{name}.o").write_bytes(library.compile_object(name, model, program, machine))
            (draft / f"{name}.h").write_text(header.render(name, model, program, machine), encoding="ascii")
            weights.write(draft / f"{name}.weights", model)
    except OSError as error:
        raise RuntimeError(f"export: cannot write to {destination}: {error}") from error
