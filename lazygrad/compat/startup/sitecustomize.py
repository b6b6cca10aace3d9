"""Carries `lazygrad run` into the Pythons that its program starts, which find this folder on PYTHONPATH.

It imports lazygrad only when PyTorch is asked for, so that other children start as fast as ever.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Trigger:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return self._finder().find_spec(name) if name == "torch" else None  # type: ignore[attr-defined]

    def find_distributions(self, context: object) -> object:
        wanted = getattr(context, "name", None) == "torch"
        return self._finder().find_distributions(context) if wanted else ()  # type: ignore[attr-defined]

    def _finder(self) -> object:
        if importlib.util.find_spec("lazygrad") is None:  # the parent had it from its working directory
            sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
        from lazygrad.compat.finder import Finder

        # Replace the trigger in place, since the caller is iterating over the list.
        sys.meta_path[sys.meta_path.index(self)] = finder = Finder()
        return finder


def _run_the_hidden_one() -> None:
    """Run the environment's own `sitecustomize`, if it has one. Python runs only the first of that name."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("LAZYGRAD_RUN") == sys.prefix:
        sys.meta_path.insert(0, _Trigger())
    _run_the_hidden_one()
