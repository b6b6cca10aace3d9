"""Lets a package import without its compiled extension, which needs PyTorch's C++ library.

Loading an extension fails, so that code which has a fallback takes it. Where that error would end an import instead,
the extension is left out, and its functions and operators raise when they are called.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from lazygrad.compat.lacking import Unusable, lacks
from lazygrad.compat.probes import recovers
from lazygrad.ops.neural import boxes

# How the dynamic linker names one of PyTorch's libraries, or a symbol of theirs.
_NEEDS_PYTORCH = re.compile(r"\blib(torch(_\w+)?|c10\w*)\.(so|dylib)|symbol.*(_Z[A-Z]+(2at|3c10|5torch)|aoti_torch_)")
# lazygrad's own forms of a package's operators. Its library `_C` counts as loaded, and its other operators raise.
REPLACED: dict[str, dict[str, Any]] = {
    "torchvision": {"nms": boxes.nms, "roi_align": boxes.roi_align, "_cuda_version": lambda: -1}
}
_left_out: set[str] = set()  # the packages that go without their extensions


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if _package(frame) != "lazygrad")


def caller_package() -> str:
    """The package of the nearest code outside lazygrad."""
    return _package(next(_callers()))


def _is_importing() -> bool:
    return any(_package(frame) == "importlib" for frame in _callers())


def _leave_out(error: Exception) -> None:
    """Raises the error of loading an extension, unless it would end an import.

    Only the package and the code that imports it can have a fallback. A handler further out is for other errors.
    """
    frames = [frame for frame in _callers() if _package(frame) != "importlib"]
    package = _package(frames[0])
    importer = next((n for n, frame in enumerate(frames) if _package(frame) != package), len(frames))
    if not _is_importing() or any(recovers(frame, type(error)) for frame in frames[: importer + 1]):
        raise error
    _left_out.add(package)


def load_library(path: str) -> None:
    package = caller_package()
    if package in REPLACED and Path(path).name.startswith("_C"):
        return _left_out.add(package)
    _leave_out(OSError(lacks(f"PyTorch's C++ library, which {path} needs")))


def caller_lacks_extension() -> bool:
    """Whether the nearest code outside lazygrad is of a package whose extension was left out."""
    return bool(_left_out) and caller_package() in _left_out


class Compiled(Unusable):
    """A function, class or operator of an extension that was left out."""

    def __getattr__(cls, name: str) -> Compiled:
        return compiled(repr(cls), name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Raises. But a call without arguments during the package's import is a feature probe, and gets None."""
        if args or kwargs or not (_is_importing() and caller_lacks_extension()):
            raise NotImplementedError(lacks(f"PyTorch's C++ library, which {cls!r} needs"))


def compiled(owner: str, name: str) -> Compiled:
    if name.startswith("__"):
        raise AttributeError(lacks(f"{owner}.{name}"))
    return Compiled(name, (), {"_full_name": f"{owner}.{name}"})


class Namespace:
    """`torch.ops`, or a namespace in it. A package finds the operators of its own extension in any namespace."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Compiled:
        if name.startswith("__") or not caller_lacks_extension():
            raise AttributeError(lacks(f"{vars(self).get('__name__')}.{name}"))
        return compiled(self.__name__, name)


class _Loader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            return super().create_module(spec)
        except ImportError as error:
            if not _NEEDS_PYTORCH.search(str(error)):
                raise
            _leave_out(error)
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = lambda name: compiled(spec.name, name)
        return module


class ExtensionFinder:
    """Stands just before Python's `PathFinder`, to see the extension modules that it finds."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is ExtensionFileLoader:
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec
