"""`compile`. Every program is compiled already, so it only gives a module the form that PyTorch gives it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lazygrad.backends import _apply_compile_mode
from lazygrad.nn.modules.module import Module

_INNER = "_orig_mod"


class OptimizedModule(Module):
    """Holds a module as `_orig_mod`, which shows in the names of its parameters, and shares its attributes."""

    _orig_mod: Any

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._orig_mod = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    @property
    def training(self) -> bool:
        return self._orig_mod.training

    @training.setter
    def training(self, training: bool) -> None:
        if self._is_wrapping():  # `Module.__init__` must not put the module into training
            self._orig_mod.training = training

    def _is_wrapping(self) -> bool:
        return _INNER in vars(self).get("_modules", ())

    def _owns(self, name: str) -> bool:
        return not self._is_wrapping() or name == _INNER or name in vars(self) or hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        inner = super().__getattr__(_INNER)
        return inner if name == _INNER else getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            super().__delattr__(name)
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._orig_mod)})

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __getitem__(self, index: Any) -> Any:
        return self._orig_mod[index]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes the keys of the module itself, which have no `_orig_mod.`."""
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        heads, inner = {name.partition(".")[0] for name in names}, self._orig_mod
        if _INNER not in heads and heads & {*inner._parameters, *inner._buffers, *inner._modules, "_extra_state"}:
            state_dict.update({f"{prefix}{_INNER}.{name}": state_dict.pop(prefix + name) for name in names})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def compile(
    model: Callable[..., Any] | None = None, *, backend: Any = "inductor", disable: bool = False, **hints: Any
) -> Any:
    """Wraps a module as PyTorch does, and returns a function as it is. It also works as a decorator.

    `mode="max-autotune"` turns on tuning by measurement for the whole process. Every program is compiled already, so
    the other options change nothing.
    """
    if not isinstance(backend, str | None) and not disable:
        raise NotImplementedError("compile: `backend` cannot be a function, since lazygrad has no FX graph to give it")
    if not disable:
        _apply_compile_mode(hints.get("mode"))
    if model is None:
        return functools.partial(compile, disable=disable)
    if not callable(model):
        raise TypeError(f"compile takes a function or a module, not {type(model).__name__}")
    is_wrapped = isinstance(model, Module) and not (disable or isinstance(model, OptimizedModule))
    return OptimizedModule(model) if is_wrapped else model  # type: ignore[arg-type]
