"""Weights that a module computes from other parameters before each call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from lazygrad.autograd import no_grad
from lazygrad.core.arguments import axis
from lazygrad.nn.functional import normalize
from lazygrad.nn.modules.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from lazygrad.nn.parameter import Parameter
from lazygrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lazygrad.nn.modules.module import Module

M = TypeVar("M", bound="Module")


@dataclass
class _Recomputed:
    """A forward pre-hook that computes the module's attribute `name` from the attributes `name + suffix`."""

    name: str
    dim: int
    suffixes: tuple[str, ...]

    def weight(self, module: Module, *parts: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, args: Any = ()) -> None:
        setattr(module, self.name, self.weight(module, *(getattr(module, self.name + end) for end in self.suffixes)))

    def install(self, module: Module, *parts: Tensor) -> None:
        delattr(module, self.name)
        for suffix, part in zip(self.suffixes, parts, strict=True):
            register = module.register_parameter if isinstance(part, Parameter) else module.register_buffer
            register(self.name + suffix, part)  # type: ignore[arg-type]
        module.register_forward_pre_hook(self)

    @classmethod
    def remove(cls, module: Module, name: str) -> None:
        hooks = module._forward_pre_hooks
        key = next((key for key, x in hooks.items() if isinstance(x, cls) and x.name == name), None)
        if key is None:
            raise ValueError(f"'{name}' of {type(module).__name__} has no {cls.__name__.strip('_')}")
        hook, training, module.training = hooks.pop(key), module.training, False
        hook(module)
        module.training, weight = training, getattr(module, name)
        for attribute in (name, *(name + suffix for suffix in hook.suffixes)):
            delattr(module, attribute)
        module.register_parameter(name, Parameter(weight.detach()))


def _parameter(module: Module, name: str) -> Tensor:
    if module._parameters.get(name) is None:
        raise RuntimeError(f"'{name}' is not a parameter of {type(module).__name__}, or is normalized already")
    return module._parameters[name]


class _WeightNorm(_Recomputed):
    def length(self, v: Tensor) -> Tensor:
        if self.dim == -1:
            return v.norm()
        others = [d for d in range(v.ndim) if d != axis(self.dim, v.ndim)]
        return v.norm(2, others, keepdim=True) if others else v.abs()

    def weight(self, module: Module, *parts: Tensor) -> Tensor:
        g, v = parts
        return v * (g / self.length(v))


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Split a weight into its length and its direction, the parameters `name_g` and `name_v`."""
    hook, weight = _WeightNorm(name, -1 if dim is None else dim, ("_g", "_v")), _parameter(module, name).detach()
    hook.install(module, Parameter(hook.length(weight)), Parameter(weight))
    hook(module)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    _WeightNorm.remove(module, name)
    return module


@dataclass
class _SpectralNorm(_Recomputed):
    iterations: int
    eps: float

    @classmethod
    def of(cls, module: Module, name: str, iterations: int, eps: float, dim: int | None) -> _SpectralNorm:
        if iterations < 1:
            raise ValueError(f"n_power_iterations must be positive, but is {iterations}")
        if dim is None:
            dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
        return cls(name, dim, ("_orig", "_u", "_v"), iterations, eps)

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def unit(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def weight(self, module: Module, *parts: Tensor) -> Tensor:
        weight, u, v = parts
        return self.divided(weight, u, v, module.training)

    def divided(self, weight: Tensor, u: Tensor, v: Tensor, training: bool, is_newer: bool = False) -> Tensor:
        """PyTorch's newer form, the parametrization, updates `u` first and conjugates. Its older one does neither."""
        matrix = self.matrix(weight)
        updates = [(u, matrix, v), (v, matrix.mH, u)] if is_newer else [(v, matrix.T, u), (u, matrix, v)]
        with no_grad():
            for target, factor, source in updates * (self.iterations if training else 0):
                target.copy_(self.unit(factor @ source))
        u, v = u.clone(), v.clone()  # as another call may write to them
        return weight / (u.conj() if is_newer else u).dot(matrix @ v)


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide a weight by its largest singular value, which each call in training mode estimates better."""
    hook, weight = _SpectralNorm.of(module, name, n_power_iterations, eps, dim), _parameter(module, name)
    hook.install(module, weight, *(hook.unit(weight.new_empty(n).normal_()) for n in hook.matrix(weight).shape))
    setattr(module, name, weight.data)  # so that initializers still reach the weight
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    _SpectralNorm.remove(module, name)
    return module
