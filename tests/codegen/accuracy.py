"""Measures a template's error against float64, beside PyTorch's error on the same operands."""

import numpy as np
import torch
from oracle import noise

import lazygrad

ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def results(program, T, device, dtype, final=None):
    """Of `program(T, make)`. Operands are rounded to the dtype, and then converted to the final one."""

    def make(*shape, seed=0, grad=False):
        x = noise(T, device, *shape, seed=seed).to(getattr(T, dtype)).to(getattr(T, final or dtype))
        return (x.realize() if T is lazygrad else x).requires_grad_(grad)

    with T.device(device):
        found = program(T, make)
    found = [x.detach() for x in (found if isinstance(found, tuple) else (found,))]
    return [x.cpu().double().numpy() for x in (T.realize(*found) if T is lazygrad else found)]


def check_error(program, device, dtype, peer=None):
    """No more than twice PyTorch's. Where PyTorch is nearly exact, two roundings' worth is allowed in float32."""
    peer = peer or ("cuda" if device == "cuda" and torch.cuda.is_available() and dtype != "float32" else "cpu")
    exact = results(program, torch, "cpu", dtype, "float64")
    both = results(program, lazygrad, device, dtype), results(program, torch, peer, dtype)
    for position, (want, ours, theirs) in enumerate(zip(exact, *both, strict=True)):
        assert ours.shape == want.shape
        error, allowed = (np.linalg.norm(x - want) / np.linalg.norm(want) for x in (ours, theirs))
        assert error <= 2 * max(allowed, 2 * ROUNDING["float32"]), f"result {position}: {error}, beside {allowed}"


def with_gradients(T, make, output, *operands):
    return output, *T.autograd.grad(output, operands, make(*output.shape, seed=9))
