"""Pruning. A pruned `weight` is the product of the parameter `weight_orig` and the buffer `weight_mask`.

A forward pre-hook, the pruning method itself, computes that product before each call of the module.
"""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from lazygrad.core.arguments import axis
from lazygrad.core.layout.layouts import contiguous_format
from lazygrad.nn.modules.module import Module
from lazygrad.ops.creation import ones_like
from lazygrad.ops.random import rand
from lazygrad.ops.shapes import cat
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured", "PruningContainer",
    "RandomStructured", "RandomUnstructured", "custom_from_mask", "global_unstructured", "identity", "is_pruned",
    "l1_unstructured", "ln_structured", "random_structured", "random_unstructured", "remove",
]  # fmt: skip

M = TypeVar("M", bound=Module)


def _hook_key(module: Module, name: str) -> Any:
    """The key of the hook that prunes a module's tensor, or None."""
    hooks = module._forward_pre_hooks.items()
    return next((key for key, x in hooks if isinstance(x, BasePruningMethod) and x._tensor_name == name), None)


def _scores(x: Tensor, given: Tensor | None) -> Tensor:
    if given is not None and given.shape != x.shape:
        raise AssertionError(f"importance_scores has shape {tuple(given.shape)}, and the tensor has {tuple(x.shape)}")
    return x if given is None else given


class BasePruningMethod(ABC):
    """Subclasses define `compute_mask`, and `PRUNING_TYPE` as "unstructured", "structured" or "global"."""

    PRUNING_TYPE: str
    _tensor_name: str

    @abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """The mask for the importance scores `t`. What `default_mask` has pruned must stay so."""

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    def apply_mask(self, module: Module) -> Tensor:
        whole, mask = (getattr(module, f"{self._tensor_name}_{part}") for part in ("orig", "mask"))
        return mask.to(whole.dtype) * whole

    @classmethod
    def apply(cls, module: Module, name: str, *args: Any, importance_scores: Any = None, **kwargs: Any) -> Any:
        """Prune a module's parameter by `cls(*args, **kwargs)`, further than before, and return the hook."""
        method: Any = cls(*args, **kwargs)
        method._tensor_name, x, key = name, getattr(module, name), _hook_key(module, name)
        scores = _scores(x, importance_scores)
        if key is None:
            mask = method.compute_mask(scores, default_mask=ones_like(x))
            module.register_parameter(f"{name}_orig", x)
            del module._parameters[name]
        else:
            earlier: Any = module._forward_pre_hooks[key]
            before = getattr(module, f"{name}_mask").detach().clone(memory_format=contiguous_format)
            mask = _pruned_further(method, scores, before)
            container = earlier if isinstance(earlier, PruningContainer) else PruningContainer(earlier)
            container.add_pruning_method(method)
            method = container
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """A pruned copy of a tensor."""
        before = ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), default_mask=before)

    def remove(self, module: Module) -> None:
        """Make the pruned values the parameter's own."""
        name, pruned = self._tensor_name, self.apply_mask(module)
        parameter = getattr(module, f"{name}_orig")
        parameter.data = pruned.data
        for attribute in (name, f"{name}_orig", f"{name}_mask"):
            if hasattr(module, attribute):
                delattr(module, attribute)
        setattr(module, name, parameter)


def _other_axes(x: Tensor, dim: int) -> list[int]:
    return [other for other in range(x.ndim) if other != axis(dim, x.ndim)]


def _pruned_further(method: Any, scores: Tensor, mask: Tensor) -> Tensor:
    """`mask`, overwritten with a method's verdict on the elements or the channels that are left."""
    left: Any
    if method.PRUNING_TYPE == "unstructured":
        left = mask == 1
    elif method.PRUNING_TYPE == "structured":
        left = (*[slice(None)] * axis(method.dim, mask.ndim), mask.sum(_other_axes(mask, method.dim)) != 0)
    elif method.PRUNING_TYPE == "global":
        left = ...
    else:
        raise ValueError(f"PRUNING_TYPE must be 'unstructured', 'structured' or 'global', not {method.PRUNING_TYPE!r}")
    result = mask.to(scores.dtype)
    result[left] = method.compute_mask(scores[left], default_mask=mask[left]).to(result.dtype)
    return result


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one tensor in turn. Its `compute_mask` applies the last."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        if args:
            self._tensor_name = args[0]._tensor_name
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"{type(method).__name__} is no BasePruningMethod")
        if method._tensor_name != self._tensor_name:
            raise ValueError(f"the container prunes {self._tensor_name!r}, and the method {method._tensor_name!r}")
        self._pruning_methods = (*self._pruning_methods, method)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return _pruned_further(self[-1], t, default_mask)


def _validate_pruning_amount_init(amount: Any) -> None:
    if not isinstance(amount, numbers.Real):
        raise TypeError(f"amount must be a count or a fraction, not {type(amount).__name__}")
    if float(amount) < 0 or (float(amount) > 1 and not isinstance(amount, numbers.Integral)):
        raise ValueError(f"amount must be a count, or a fraction from 0 to 1, not {amount}")


def _compute_nparams_toprune(amount: Any, tensor_size: int) -> int:
    return int(amount) if isinstance(amount, numbers.Integral) else round(amount * tensor_size)


def _validate_pruning_amount(amount: int, tensor_size: int) -> None:
    if amount > tensor_size:
        raise ValueError(f"{amount} of {tensor_size} cannot be pruned")


class _ByRank(BasePruningMethod):
    """Prunes the `amount` elements or channels of least importance."""

    def __init__(self, amount: float) -> None:
        _validate_pruning_amount_init(amount)
        self.amount = amount

    def _importance(self, t: Tensor) -> Tensor:
        """Of each element or channel, in a shape that broadcasts to that of `t`."""
        raise NotImplementedError

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        importance = self._importance(t.detach())
        count = _compute_nparams_toprune(self.amount, importance.numel())
        _validate_pruning_amount(count, importance.numel())
        least = importance.flatten().topk(count, largest=False).indices
        kept = default_mask.new_ones(importance.numel()).index_fill(0, least, 0)
        return (default_mask * kept.view(importance.shape)).contiguous()


class L1Unstructured(_ByRank):
    PRUNING_TYPE = "unstructured"

    def _importance(self, t: Tensor) -> Tensor:
        return t.abs()


class RandomUnstructured(_ByRank):
    PRUNING_TYPE = "unstructured"

    def _importance(self, t: Tensor) -> Tensor:
        return rand(t.shape, device=t.device)


class LnStructured(_ByRank):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def _importance(self, t: Tensor) -> Tensor:
        return t.norm(self.n, _within_channels(t, self.dim), keepdim=True)


class RandomStructured(_ByRank):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def _importance(self, t: Tensor) -> Tensor:
        within = _within_channels(t, self.dim)
        return rand([1 if at in within else extent for at, extent in enumerate(t.shape)], device=t.device)


def _within_channels(t: Tensor, dim: int) -> list[int]:
    if t.ndim < 2:
        raise ValueError(f"structured pruning needs at least 2 dimensions, but the shape is {tuple(t.shape)}")
    return _other_axes(t, dim)


class Identity(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise AssertionError(f"a mask of shape {tuple(self.mask.shape)} does not fit {tuple(default_mask.shape)}")
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: M, name: str) -> M:
    Identity.apply(module, name)
    return module


def random_unstructured(module: M, name: str, amount: float) -> M:
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: M, name: str, amount: float, importance_scores: Tensor | None = None) -> M:
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: M, name: str, amount: float, dim: int) -> M:
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(module: M, name: str, amount: float, n: Any, dim: int, importance_scores: Tensor | None = None) -> M:
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: M, name: str, mask: Tensor) -> M:
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]], pruning_method: Any, importance_scores: Any = None, **kwargs: Any
) -> None:
    """Prune several parameters, each given as `(module, name)`, as if they were one vector."""
    places, method = [(module, name) for module, name in parameters], pruning_method(**kwargs)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured needs an unstructured method, not a {method.PRUNING_TYPE} one")
    if not isinstance(importance_scores, dict | None):
        raise TypeError(f"importance_scores must be a dict, not {type(importance_scores).__name__}")
    tensors = {place: getattr(*place) for place in places}
    scores = cat([(importance_scores or {}).get(place, tensors[place]).flatten() for place in places])
    before = cat([getattr(owner, f"{name}_mask", ones_like(tensors[owner, name])).flatten() for owner, name in places])
    masks = _pruned_further(method, scores, before).split([tensors[place].numel() for place in places])
    for place, mask in zip(places, masks, strict=True):
        custom_from_mask(*place, mask.view_as(tensors[place]))


def remove(module: M, name: str) -> M:
    """Make a parameter's pruning permanent, and take its mask and hook away."""
    if (key := _hook_key(module, name)) is None:
        raise ValueError(f"{name!r} of {type(module).__name__} is not pruned")
    hook: Any = module._forward_pre_hooks.pop(key)
    hook.remove(module)
    return module


def is_pruned(module: Module) -> bool:
    return any(
        isinstance(x, BasePruningMethod) for inner in module.modules() for x in inner._forward_pre_hooks.values()
    )
