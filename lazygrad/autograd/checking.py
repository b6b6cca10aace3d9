"""Checks a gradient against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.forward_ad import dual_level, make_dual, unpack_dual
from lazygrad.autograd.gradient import grad
from lazygrad.ops.creation import eye, zeros_like
from lazygrad.ops.shapes import cat, stack
from lazygrad.tensors.tensor import Tensor

_CAN_BE_OFF = {"check_batched_grad", "check_batched_forward_grad", "check_undefined_grad", "fast_mode", "nondet_tol"}


class GradcheckError(RuntimeError):
    """A gradient differs from the finite differences of its function."""


def _reals(x: Tensor) -> Tensor:
    """The elements as a vector. Those of a complex tensor are its real parts, and then its imaginary ones."""
    return cat([x.real.flatten(), x.imag.flatten()]) if x.is_complex() else x.flatten()


def _results(func: Callable[..., Any], inputs: Sequence[Any]) -> Tensor:
    """The function's differentiable results, as one real vector."""
    results = func(*inputs)
    listed = results if isinstance(results, tuple | list) else [results]
    return cat([_reals(y) for y in listed if y.requires_grad] or [_reals(y) for y in listed])


def _units(x: Tensor) -> Tensor:
    """A step of 1 in each of its `_reals`."""
    units = eye(x.numel(), dtype=x.dtype, device=x.device).view(x.numel(), *x.shape)
    return cat([units, units * 1j]) if x.is_complex() else units


def _derived(y: Tensor, x: Tensor) -> Tensor:
    """The Jacobian, with a column for each result."""
    if not y.requires_grad:
        return stack([_reals(zeros_like(x))] * len(y), 1)
    return stack([_reals(grad(y, x, unit, retain_graph=True, materialize_grads=True)[0]) for unit in _units(y)], 1)


def _pushed(func: Callable[..., Any], inputs: Sequence[Any], position: int) -> Tensor:
    """As `_derived`, in forward mode."""
    x, rows = inputs[position], []
    for unit in _units(x):
        with dual_level():
            y, tangent = unpack_dual(_results(func, [*inputs[:position], make_dual(x, unit), *inputs[position + 1 :]]))
        rows.append(zeros_like(y) if tangent is None else tangent)
    return stack(rows)


def _measured(func: Callable[..., Any], inputs: Sequence[Any], x: Tensor, eps: float) -> Tensor:
    """The Jacobian by central differences. It changes `x` in place, which `func` may reach as a parameter."""
    original = x.detach().clone()

    def at(step: Tensor) -> Tensor:
        x.data.copy_(original + step)
        return _results(func, inputs).detach().realize()

    try:
        return stack([(at(unit * eps) - at(unit * -eps)) / (2 * eps) for unit in _units(x)])
    finally:
        x.data.copy_(original)


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    **options: Any,
) -> bool:
    """Compare the Jacobian of `func` with central differences, for each input that requires grad. Use float64."""
    if asked := [name for name, value in options.items() if value or name not in _CAN_BE_OFF]:
        raise NotImplementedError(f"gradcheck: `{min(asked)}` is not supported")
    if not (check_forward_ad or check_backward_ad):
        raise AssertionError("gradcheck: expected at least one of check_forward_ad and check_backward_ad to be True")
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    checked = {position: x for position, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    if not checked:
        raise ValueError("gradcheck expects at least one input tensor to require gradient")
    for position, x in checked.items():
        found = [_derived(_results(func, inputs), x)] if check_backward_ad else []
        found += [_pushed(func, inputs, position)] if check_forward_ad else []
        measured = _measured(func, inputs, x, eps)
        for derived in found:
            if not derived.to(measured.dtype).allclose(measured, rtol, atol):
                if not raise_exception:
                    return False
                jacobians = f"numerical {measured}\nanalytical {derived}"
                raise GradcheckError(f"Jacobian mismatch for input {position}:\n{jacobians}")
    return True
