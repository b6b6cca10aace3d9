"""Makes a module's tensor the result of other modules, computed each time that it is read."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from lazygrad.autograd.grad_mode import no_grad
from lazygrad.nn.modules.container import ModuleDict, ModuleList
from lazygrad.nn.modules.module import Module
from lazygrad.nn.parameter import Parameter
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

M = TypeVar("M", bound=Module)


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Inside it, each parametrized tensor is computed once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _keep(module: Module, name: str, x: Tensor) -> None:
    (module.register_parameter if isinstance(x, Parameter) else module.register_buffer)(name, x)  # type: ignore[arg-type]


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, and their input: `original`, or `original0`, `original1` and so on."""

    def __init__(self, modules: list[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe, source = unsafe, self._inverted(original, strict=False)
        self.is_tensor = isinstance(source, Tensor)
        self.ntensors = 1 if self.is_tensor else len(source)
        if self.is_tensor:
            original.data = source  # it keeps its identity, for optimizers that hold it
            _keep(self, "original", original)
        for i, part in enumerate(() if self.is_tensor else source):
            is_trained = isinstance(original, Parameter)
            _keep(self, f"original{i}", Parameter(part, original.requires_grad) if is_trained else part.detach())

    @no_grad()
    def _inverted(self, value: Any, strict: bool) -> Any:
        for module in reversed(list(self)):
            if strict and not hasattr(module, "right_inverse"):
                raise RuntimeError(f"the parametrization {type(module).__name__} has no right_inverse")
            with contextlib.suppress(*[NotImplementedError] * (not strict)):
                value = module.right_inverse(value) if hasattr(module, "right_inverse") else value
        return value

    def _originals(self) -> list[Tensor]:
        return [self.original] if self.is_tensor else [getattr(self, f"original{i}") for i in range(self.ntensors)]

    def right_inverse(self, value: Tensor) -> None:
        source = self._inverted(value, strict=True)
        for original, part in zip(self._originals(), [source] if self.is_tensor else source, strict=True):
            original.data = part

    def forward(self) -> Tensor:
        values = self._originals()
        for module in self:
            values = [module(*values)]
        return values[0]


def _property(name: str) -> property:
    def get(self: Module) -> Tensor:
        chain, known = self.parametrizations[name], {} if _cache.values is None else _cache.values
        if chain not in known:
            known[chain] = chain()
        return known[chain]

    return property(get, lambda self, value: self.parametrizations[name].right_inverse(value))


def type_before_parametrizations(module: Module) -> type:
    return vars(type(module)).get("_plain_class", type(module))


def _update_class(module: Module) -> None:
    """Give the module a class with a property for each parametrized tensor. It is new, since copies share the old."""
    plain, members = type_before_parametrizations(module), {name: _property(name) for name in module.parametrizations}
    if members:
        module.__class__ = type(f"Parametrized{plain.__name__}", (plain,), {**members, "_plain_class": plain})
    else:
        module.__class__ = plain
        del module.parametrizations


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    table = getattr(module, "parametrizations", None)
    return isinstance(table, ModuleDict) and (len(table) > 0 if tensor_name is None else tensor_name in table)


def _check_kept(name: str, before: Tensor, after: Tensor) -> None:
    if (after.shape, after.dtype) != (before.shape, before.dtype):
        raise ValueError(f"a parametrization may not change the shape or dtype of '{name}', unless unsafe=True")


def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            _check_kept(tensor_name, before := getattr(module, tensor_name), parametrization(before))
        module.parametrizations[tensor_name].append(parametrization)
        return module
    original = (module._parameters | module._buffers).get(tensor_name)
    if original is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer '{tensor_name}'")
    before, chain = original.detach(), ParametrizationList([parametrization], original, unsafe)
    try:
        if not unsafe:
            _check_kept(tensor_name, before, chain())
    except Exception:
        original.data = before
        raise
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = chain
    _update_class(module)
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"'{tensor_name}' of {type(module).__name__} is not parametrized")
    chain = module.parametrizations[tensor_name]
    kept = chain._originals()[0]
    if not chain.is_tensor:
        if not leave_parametrized:
            raise ValueError(f"'{tensor_name}' is made of several tensors, so it needs leave_parametrized=True")
        kept = Parameter(chain(), kept.requires_grad) if isinstance(kept, Parameter) else chain()
    elif leave_parametrized:
        kept.data = chain()
    del module.parametrizations[tensor_name]
    _update_class(module)
    _keep(module, tensor_name, kept)
    return module
