"""Weight norm and spectral norm as parametrizations. `normalized_weights` has their formulas and older forms."""

from __future__ import annotations

from typing import Any

from lazygrad.nn.modules.module import Module
from lazygrad.nn.utils import normalized_weights as formulas
from lazygrad.nn.utils.parametrize import M, register_parametrization
from lazygrad.tensors.tensor import Tensor

__all__ = ["spectral_norm", "weight_norm"]


class _WeightNorm(Module):
    def __init__(self, name: str, dim: int | None) -> None:
        super().__init__()
        self.formula = formulas._WeightNorm(name, -1 if dim is None else dim, ())

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return self.formula.weight(self, weight_g, weight_v)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self.formula.length(weight), weight

    def rename_older_keys(self, _: Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        name = self.formula.name
        for number, older in enumerate([f"{prefix}{name}_g", f"{prefix}{name}_v"]):
            if older in state_dict:
                state_dict[f"{prefix}parametrizations.{name}.original{number}"] = state_dict.pop(older)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Checkpoints of `nn.utils.weight_norm` load too."""
    register_parametrization(module, name, parametrization := _WeightNorm(name, dim), unsafe=True)
    module.register_load_state_dict_pre_hook(parametrization.rename_older_keys)
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, formula: formulas._SpectralNorm) -> None:
        super().__init__()
        self.formula = formula
        if weight.ndim > 1:
            for name, length in zip(("_u", "_v"), formula.matrix(weight).shape, strict=True):
                self.register_buffer(name, formula.unit(weight.new_empty(length).normal_()))
            for _ in range(15):
                self(weight.detach()).realize()

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self.formula.unit(weight)
        return self.formula.divided(weight, self._u, self._v, self.training, is_newer=True)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer '{name}'")
    formula = formulas._SpectralNorm.of(module, name, n_power_iterations, eps, dim)
    return register_parametrization(module, name, _SpectralNorm(weight, formula))
