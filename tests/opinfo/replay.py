"""Runs one of PyTorch's OpInfo samples in both frameworks, and compares results and gradients."""

import functools
import warnings

import numpy as np
import torch
from oracle import assert_same, noise

import lazygrad


def _stable(name):
    """lazygrad's sort is always stable, and PyTorch's on request."""

    def call(T, x, dim=-1, descending=False, stable=None):
        return getattr(T, name)(x, dim=dim, descending=descending, stable=True)

    return call


def _at_fixed_steps(rank):
    def call(T, x, *args, **options):
        steps = noise(T, "cpu", *(1, *x.shape[:-rank])[-2:], rank, dtype=x.dtype).sigmoid()
        return getattr(T.nn.functional, f"fractional_max_pool{rank}d")(x, *args, **{"_random_samples": steps} | options)

    return call


# The operations that are not called with a sample's arguments as they stand.
_CALLS = {
    "sort": _stable("sort"),
    "argsort": _stable("argsort"),
    "where": lambda T, x, condition, other: T.where(condition, x, other),
    **{name: lambda T, x, name=name: getattr(x, name) for name in ("H", "T", "mH", "mT")},
    **{
        name: lambda T, x, *args, name=name, **options: getattr(x.detach(), f"{name}_")(*args, **options)
        for name in ("cauchy", "exponential", "geometric", "log_normal", "uniform")
    },
    "zero_": lambda T, x: x.clone().zero_(),
    "resize_as_": lambda T, x, other: x.clone().resize_as_(other),
    "nn.functional.fractional_max_pool2d": _at_fixed_steps(2),
    "nn.functional.fractional_max_pool3d": _at_fixed_steps(3),
    "nn.functional.triplet_margin_with_distance_loss": lambda T, *args, distance_function=None, **options: (
        T.nn.functional.triplet_margin_with_distance_loss(
            *args, distance_function=distance_function and T.nn.PairwiseDistance(), **options
        )
    ),
    "randn": lambda T, size, **options: T.randn(size, **options),
    "polygamma": lambda T, x, n: T.polygamma(n, x),
    "special.polygamma": lambda T, x, n: T.special.polygamma(n, x),
    "einsum": lambda T, operands, equation: T.einsum(equation, *operands),
    "nn.functional.embedding": lambda T, weight, index, **options: T.nn.functional.embedding(index, weight, **options),
    "nn.functional.embedding_bag": lambda T, weight, index, **options: T.nn.functional.embedding_bag(
        index, weight, **options
    ),
}
# PyTorch does not say which of several equal elements these pick, and narrow types have many.
_ANY_TIED_INDEX = {"kthvalue", "median", "mode", "topk"}
_TOLERANCES = {torch.bfloat16: (1.6e-2, 4e-3), torch.float16: (2e-3, 1e-3)}


@functools.cache
def database():
    """Each name's variants. Importing them takes seconds, so that waits for the first test."""
    from torch.testing._internal.common_methods_invocations import op_db

    variants = {}
    for op in op_db:
        variants.setdefault(op.name, []).append(op)
    return variants


def samples(name, dtype):
    """The deterministic samples of all variants of a name, the same on every run."""
    found = []
    for op in database()[name]:
        if op.supports_dtype(dtype, "cpu"):
            torch.manual_seed(0)
            has_gradient = dtype is torch.float32 or (dtype.is_complex and dtype in op.supported_backward_dtypes("cpu"))
            found += op.sample_inputs("cpu", dtype, requires_grad=has_gradient and op.supports_autograd)
    return [sample for sample in found if not sample.kwargs.get("dropout_p")]


def bad_samples(name):
    """Those that PyTorch refuses, but for those with an `out`, which lazygrad casts to."""
    found = [case.sample_input for op in database()[name] if op.error_inputs_func for case in op.error_inputs("cpu")]
    return [sample for sample in found if "out" not in sample.kwargs]


def function(T, name):
    if name in _CALLS:
        return functools.partial(_CALLS[name], T)
    if "." in name or callable(getattr(torch, name, None)):
        return functools.reduce(getattr, name.split("."), T)
    return getattr(T.Tensor, name)


class Arguments:
    """A sample's arguments, copied for one framework. `leaves` are the tensors that take gradients."""

    def __init__(self, T, device, sample, widen=False):
        self.T, self.device, self.widen, self.leaves = T, device, widen, []
        self.args = self._copy((sample.input, *sample.args))
        self.kwargs = {key: device if key == "device" else self._copy(x) for key, x in sample.kwargs.items()}

    def _copy(self, x):
        if isinstance(x, torch.Tensor):
            return self._tensor(x)
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(self._copy, x))
        if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
            return getattr(self.T, str(x).removeprefix("torch."))
        return x

    def _tensor(self, x):
        if x.layout is not torch.strided:  # its values take the gradient
            coo = x.detach().to_sparse_coo().coalesce()
            parts = self._tensor(coo.indices()), self._tensor(coo.values().clone().requires_grad_(x.requires_grad))
            return self.T.sparse_coo_tensor(*parts, tuple(x.shape)).to_sparse(layout=self._copy(x.layout))
        values = x.detach().float() if x.dtype is torch.bfloat16 else x.detach()
        dtype = self._copy(values.dtype if self.widen else x.dtype)
        copy = self.T.tensor(np.array(values.numpy(force=True), order="C"), dtype=dtype, device=self.device)
        if x.requires_grad:
            self.leaves.append(copy.requires_grad_())
        return copy

    def call(self, operation):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return operation(*self.args, **self.kwargs)

    def gradients(self, results):
        """Of the results, weighted by noise. An operand that takes no part has zeros."""
        T = self.T
        seeds = [noise(T, self.device, *y.shape, dtype=y.dtype, seed=i) for i, y in enumerate(results)]
        found = T.autograd.grad(results, self.leaves, seeds, allow_unused=True)
        found = [None if T is torch and g is not None and g._is_zerotensor() else g for g in found]
        return [T.zeros_like(x) if g is None else g.to_dense() for x, g in zip(self.leaves, found, strict=True)]


def _flat(results):
    return [y for part in results for y in _flat(part)] if isinstance(results, list | tuple) else [results]


def _dense(results):
    return [y.to_dense() if hasattr(y, "to_dense") else y for y in results]


def _assert_close(got, want, where, elementwise):
    """The error of a sum goes with its terms and not with itself, so the largest result sets the scale."""
    assert len(got) == len(want), f"{where}: {len(got)} results, but PyTorch gives {len(want)}"
    lazygrad.realize(*(x for x in got if isinstance(x, lazygrad.Tensor)))
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        rtol, atol = _TOLERANCES.get(getattr(b, "dtype", None), (1e-4, 1e-5))
        if not elementwise and isinstance(b, torch.Tensor) and (b.is_floating_point() or b.is_complex()) and b.numel():
            atol *= max(1.0, b.detach().nan_to_num(0, 0, 0).abs().max().item())
        assert_same(a, b, rtol, atol, f"{where} {i}")


def refuses_after_a_write(T, name, sample, place):
    """Whether the gradient raises once the operand or result at that place has been changed. It computes no values."""
    arguments = Arguments(T, "cpu", sample)
    operands = [x for x in _flat([*arguments.args, *arguments.kwargs.values()]) if isinstance(x, T.Tensor)]
    with lazygrad.device("cpu"):
        results = [y for y in _flat(arguments.call(function(T, name))) if isinstance(y, T.Tensor)]
    tracked = [y for y in results if y.requires_grad]
    if not (tracked and arguments.leaves) or place >= len(operands + results):
        return None
    try:
        (operands + results)[place].detach().zero_()
        T.autograd.grad(tracked, arguments.leaves, [T.ones_like(y) for y in tracked], allow_unused=True)
    except RuntimeError:
        return True
    return False


def check(name, sample, dtype, device, elementwise):
    theirs, ours = Arguments(torch, "cpu", sample), Arguments(lazygrad, device, sample)
    kept = slice(1 if name in _ANY_TIED_INDEX and dtype is not torch.float32 else None)
    want = _dense(_flat(theirs.call(function(torch, name))))[kept]
    with lazygrad.device(device):
        got = _dense(_flat(ours.call(function(lazygrad, name))))[kept]
    try:
        _assert_close(got, want, "result", elementwise)
    except AssertionError:
        if dtype is not torch.bfloat16:
            raise
        # PyTorch rounds between the steps of some operations. Rounding once, at the end, is right too.
        exact = _flat(Arguments(torch, "cpu", sample, widen=True).call(function(torch, name)))[kept]
        _assert_close(got, [x.to(y.dtype) for x, y in zip(exact, want, strict=True)], "result", elementwise)
    tracked = [i for i, y in enumerate(want) if getattr(y, "requires_grad", False)]
    if tracked and theirs.leaves:
        gradients = ours.gradients([got[i] for i in tracked])
        expected = theirs.gradients([want[i] for i in tracked])
        _assert_close(gradients, expected, "gradient", elementwise)
