"""Composite operations as formulas over primitives, from which their bounds and those of their gradients follow.

The expected values come from a run of PyTorch as it is, but for `PlainNorms`.
"""

import math

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from differential.bounds import unobserved
from differential.rules import epsilon, least, widened


def _unwrapped(x):
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def _is_empty_batch_of_scalars(x):
    """It has nothing to bound, and PyTorch's arithmetic on it fails, since that looks at the first item."""
    return isinstance(x, torch.Tensor) and not x.ndim and not _unwrapped(x).numel()


class Composites(TorchFunctionMode):
    replaced = frozenset(
        [torch.Tensor.softmax, torch.Tensor.log_softmax, torch.Tensor.var, F.cross_entropy, F.gelu, F.silu]
        + [torch.einsum, F.layer_norm, F.batch_norm, F.scaled_dot_product_attention]
    )

    def __init__(self, bounds):
        super().__init__()
        self.bounds = bounds

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in self.replaced or _is_empty_batch_of_scalars(args[0]):
            return function(*args, **kwargs)
        with _disable_current_modes():
            real = function(*args, **kwargs)  # whose strides decide what later lines share. It checks, too.
        result = getattr(self, function.__name__)(*args, **kwargs)
        if result.stride() == real.stride():
            return result
        if any(level.key().name == "Vmap" for level in torch._C._functorch.get_interpreter_stack() or ()):
            return torch.empty_like(real).copy_(result)  # which keeps the place of the batch
        return result.new_empty_strided(result.shape, real.stride()).copy_(result)

    def allow_underflow(self, dtype):
        self.bounds.underflow = max(self.bounds.underflow, least(dtype))

    def blurred(self, x, dtype):
        """The value and its gradient, in at least float32, which may each have been rounded to the dtype."""
        self.allow_underflow(dtype)
        self.bounds.widened.add(x.dtype)
        with unobserved():
            one = self.bounds.note(torch.ones((), dtype=torch.float64), epsilon(dtype))
        return x.to(widened(x.dtype), copy=True) * one

    def wide(self, x):
        return self.blurred(x, widened(x.dtype))

    def shifted(self, x, dim):
        """Any shift gives the same softmax, so the maximum's own error does not count."""
        x = self.wide(x)
        with _disable_current_modes():
            top = x.detach().amax(dim, keepdim=True) if x.numel() else 0
        return x - top

    def softmax(self, x, dim):
        self.allow_underflow(x.dtype)  # in the powers too, since the gradient takes them from the rounded result
        powers = self.blurred(self.shifted(x, dim).exp(), x.dtype)
        return (powers / powers.sum(dim, keepdim=True)).to(x.dtype, copy=True)

    def log_softmax(self, x, dim):
        shifted = self.shifted(x, dim)
        # The gradient takes the probabilities from the rounded result.
        logarithms = self.blurred(shifted - shifted.exp().sum(dim, keepdim=True).log(), x.dtype)
        return (logarithms - logarithms.exp().sum(dim, keepdim=True).log()).to(x.dtype)

    def cross_entropy(self, x, target, reduction, **defaults):
        losses = -self.log_softmax(x, 1).gather(1, target.unsqueeze(1)).squeeze(1)
        return losses if reduction == "none" else getattr(losses, reduction)()

    def einsum(self, *operands):
        """PyTorch takes a sum of one term for a product, which can be a negative zero."""
        inner = _unwrapped(result := torch.einsum(*operands))
        with unobserved():
            self.bounds.note(inner, self.bounds.error(inner), is_signed=False)
        return result

    def gelu(self, x):
        wide = self.wide(x)
        return (wide * 0.5 * (1 + (wide * math.sqrt(0.5)).erf())).to(x.dtype)

    def silu(self, x, inplace):
        wide = self.wide(x)
        return (wide * wide.sigmoid()).to(x.dtype)

    def centered(self, x, axes):
        wide = self.wide(x)
        return wide - wide.mean(axes, keepdim=True)

    def var(self, x, dim, correction):
        centered = self.centered(x, dim)
        total = (centered * centered).sum(dim, keepdim=True)  # PyTorch cannot divide an empty batch of scalars
        return (total / max((x.shape or [1])[dim] - correction, 0)).squeeze(dim).to(x.dtype, copy=True)

    def normalized(self, x, axes, weight, bias, eps):
        centered = self.centered(x, axes)
        scaled = centered * ((centered * centered).mean(axes, keepdim=True) + eps).rsqrt()
        return (scaled * self.wide(weight) + self.wide(bias)).to(x.dtype)

    def layer_norm(self, x, shape, weight, bias, eps):
        return self.normalized(x, list(range(-len(shape), 0)), weight, bias, eps)

    def batch_norm(self, x, mean, variance, weight, bias, eps, **defaults):
        weight, bias = (y.reshape(-1, *[1] * (x.ndim - 2)) for y in (weight, bias))
        return self.normalized(x, [0, *range(2, x.ndim)], weight, bias, eps)

    def scaled_dot_product_attention(self, q, k, v, mask=None, *, is_causal=False, scale=None, enable_gqa=False):
        dtype = q.dtype
        q, k, v = q.to(widened(dtype), copy=True), k.to(widened(dtype), copy=True), self.blurred(v, dtype)
        if enable_gqa:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = q @ k.mT * (scale or max(q.shape[-1], 1) ** -0.5)
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None:  # PyTorch's fallback adds a mask of bools too, and so keeps a NaN that it hides
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        is_blind = (scores == -math.inf).all(-1, keepdim=True)
        powers = self.blurred(self.shifted(scores.masked_fill(is_blind, 0), -1).exp(), dtype)
        return ((powers / powers.sum(-1, keepdim=True)).masked_fill(is_blind, 0) @ v).to(dtype)


class PlainNorms(Composites):
    """For forward mode. Finite differences refute PyTorch's derivatives of the tangents of its own norms."""

    replaced = frozenset([F.layer_norm, F.batch_norm])

    def __init__(self):
        super().__init__(None)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in self.replaced and not args[0].numel():  # for which the formula would have another history
            return function(*args, **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)

    def wide(self, x):
        return x.to(widened(x.dtype))
