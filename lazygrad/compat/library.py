"""`torch.library`'s operators that are written in Python. What only serves a tracer is accepted and never called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from lazygrad.autograd import Function
from lazygrad.compat.inert import unchanged

namespaces = SimpleNamespace()  # which `torch.ops` shows


class CustomOpDef:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._differentiable, self.default = function, function, self
        namespace, _, operator = name.partition("::")
        setattr(vars(namespaces).setdefault(namespace, SimpleNamespace()), operator, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._differentiable(*bound.args, **bound.kwargs)

    def register_fake(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Any = None) -> None:
        members = {"forward": self._function, "backward": backward, "setup_context": setup_context or (lambda *_: None)}
        operation: Any = type("CustomOp", (Function,), {name: staticmethod(x) for name, x in members.items()})
        self._differentiable = operation.apply


def custom_op(
    name: str, fn: Any = None, /, *, mutates_args: Any, device_types: Any = None, schema: Any = None, tags: Any = None
) -> Any:
    return functools.partial(CustomOpDef, name) if fn is None else CustomOpDef(name, fn)


def register_autograd(op: Any, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
    operator: Any = functools.reduce(getattr, op.split("::"), namespaces) if isinstance(op, str) else op
    operator.register_autograd(backward, setup_context=setup_context)


def register_fake(op: Any, func: Any = None, /, **options: Any) -> Any:
    return unchanged(func)


impl_abstract = register_fake
