"""For each of PyTorch's primitive operations, how it passes on its operands' errors, and what it may add to them."""

import functools
import itertools
import math

import torch

INF = math.inf


def epsilon(dtype):
    """Two roundings of one number lie within this share of it. Bounds are float64, so that type gets some room."""
    return max(torch.finfo(dtype).eps, 2.0**-44)


def least(dtype):
    """What an underflow may lose. Fast exponentials flush what is subnormal in float32."""
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(widened(dtype)).tiny)


def widened(dtype):
    return torch.promote_types(dtype, torch.float32)


def _tensors(args):
    lists = (arg if isinstance(arg, list | tuple) else [arg] for arg in args)
    return [x for x in itertools.chain(*lists) if isinstance(x, torch.Tensor)]


class Call:
    def __init__(self, bounds, name, args, kwargs):
        if name in ("copy", "_to_copy"):
            name, args, kwargs = "alias", args[name == "copy" :][:1], {}
        self.bounds, self.name, self.args = bounds, name, args
        self.kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "out")}
        self.operands = [] if name in FILLS else _tensors(args)
        self.errors = {id(x): error for x in self.operands if (error := bounds.error(x)) is not None}
        # As opposed to positions and masks. Integers are followed only where they are plainly moved.
        self.numbers = [x for x in self.operands if x.is_floating_point() or name in PLAIN_MOVES]
        self._known = {}

    def bound(self, result, position):
        """The error of one result, and whether the signs of its zeros are settled."""
        self.result, self.position = result, position
        if self.name == "alias" and not self.operands and result.is_floating_point():
            # Beside an item of no dimensions, `vmap` rounds a number to the item's dtype. A plain call does not.
            return _distance(result.double(), torch.tensor(self.args[0], dtype=torch.float64)), True
        if not self.operands or not (self.errors or self.numbers or result.is_floating_point()):
            return None, not self.bounds.in_gradient  # `jvp` fills in zeros for a tangent that is missing
        if self.name not in RULES:
            raise NotImplementedError(f"rules.py has no rule for {self.name}")
        rule = RULES[self.name]
        error = rule(self)
        for x in (x for x in self.operands if id(x) in self.errors and not self.is_number(x)):
            is_local = rule in POINTWISE_RULES or self.name in ("where", "masked_fill")
            doubt = anything_where(self.error(x) > 0) if is_local else torch.tensor(INF)
            error = doubt if error is None else error + doubt
        if self.meets_missing_tangent():
            error = anything_where(result.isnan()) + (0 if error is None else error)
        is_signed = self.name in KEEP_SIGNS and not self.bounds.in_gradient
        return error, is_signed and all(map(self.bounds.is_signed, self.numbers))

    def release(self):
        """The keys of what it has worked out lead back to it, so large tensors would wait for the cycle collector."""
        self._known.clear()

    def meets_missing_tangent(self):
        """Some of PyTorch's products skip one. Others take zeros for it, which make a NaN of an infinity."""
        factors = self.numbers[-2:] if self.bounds.in_forward_mode and self.name in PRODUCTS else ()
        return any(x._is_zerotensor() or not x.any() for x in factors)

    def is_number(self, x):
        return any(x is y for y in self.numbers)

    def error(self, x):
        return self.errors[id(x)] if id(x) in self.errors else torch.zeros(x.shape, dtype=torch.float64)

    def on(self, replace, name=None, args=None):
        """The result if each floating operand is replaced."""
        if replace not in self._known:
            self._known[replace] = getattr(torch.ops.aten, name or self.name)(
                *self._replaced(replace, args or self.args), **self.kwargs
            )
        results = self._known[replace]
        return results[self.position] if isinstance(results, tuple | list) else results

    def _replaced(self, replace, arg):
        if isinstance(arg, list | tuple):
            return [self._replaced(replace, x) for x in arg]
        return replace(arg) if isinstance(arg, torch.Tensor) and self.is_number(arg) else arg

    def wide(self):
        return self.on(torch.Tensor.double).double()

    def largest(self, x):
        return _magnitude(x) + self.error(x)


def anything_where(mask):
    return torch.where(mask, INF, 0.0).double()


def _magnitude(x):
    return x.double().abs().nan_to_num(0, 0)


def _distance(a, b):
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(INF, INF))


def _rounded(call, error, inexact=False):
    """Adds the rounding to the result's dtype, for elements that have an error or are inexact."""
    dtype, wide = call.result.dtype, call.wide()
    if not dtype.is_floating_point:
        return anything_where(error > 0)
    error = error + torch.where((error > 0) | inexact, _distance(wide, call.result.double()), 0)
    largest, underflow = _magnitude(wide) + error, max(least(dtype), call.bounds.underflow)
    error = torch.where((error > 0) | inexact, error + epsilon(dtype) * largest + underflow, 0)
    return error + anything_where((error > 0) & (largest + error > _ceiling(call.bounds, dtype)))


def _ceiling(bounds, dtype):
    """Attention's gradients, and a composite's second one, may pass through the dtype of its operands."""
    narrows = bounds.in_second_gradient or (bounds.in_gradient and bounds.may_attend)
    return min(torch.finfo(x).max for x in [dtype, *(bounds.widened if narrows else ())])


def _spread(call):
    """How far a pointwise result moves while its operands range over their bounds. The ends are the extremes."""
    error = torch.zeros(call.result.shape, dtype=torch.float64)
    uncertain = [x for x in call.numbers if id(x) in call.errors]
    narrowest = max((epsilon(x.dtype) for x in call.numbers if x.ndim), default=0)
    for signs in itertools.product((-1, 1), repeat=len(uncertain)) if uncertain else ():
        # A tensor with no dimensions is first rounded to the dtype of the others.
        moves = {id(x): sign * call.error(x) for x, sign in zip(uncertain, signs, strict=True)}
        moves |= {
            id(x): moves[id(x)] + moves[id(x)].sign() * narrowest * _magnitude(x) for x in uncertain if not x.ndim
        }
        end = call.on(lambda x, moves=moves: x.double() + moves.get(id(x), 0))
        error = error.maximum(_distance(end.double(), call.wide()))
    return sum((anything_where(call.error(x) == INF) for x in uncertain), error)


def selecting(call):
    """It does not round."""
    return _rounded(call, _spread(call)) if call.errors else None


def jumping(call):
    """It does not round, but the ends of a range say nothing about the inside."""
    error = sum(anything_where(error > 0) for error in call.errors.values()) if call.errors else None
    is_half = call.result.is_floating_point() and call.result.element_size() == 2
    if call.name == "floor_divide" and is_half and torch.as_tensor(call.args[1]).numel() > 1:
        # With several divisors PyTorch rounds each step to half precision. With one it keeps the digits, as we do.
        unit, size = epsilon(call.result.dtype), call.result.double().abs().nan_to_num(0, 0)
        rounds = torch.as_tensor(call.args[0]).double().abs() * unit > 1
        error = rounds * (1 + 2 * unit * size) + (0 if error is None else error)
    return error


def equality(call):
    if not call.errors:
        return None
    reach = sum(call.errors.values())
    first, second = (torch.as_tensor(x, dtype=torch.float64) for x in call.args)
    return anything_where((reach > 0) & ~((first - second).abs() > 2 * reach))


def arithmetic(call):
    """IEEE 754 fixes the bits, but a product may fuse with a sum, and gradients and attention may keep more digits."""
    dtype, bounds = call.result.dtype, call.bounds
    if not dtype.is_floating_point:
        return _truncation(call)
    if call.name == "add" and (bounds.in_gradient or call.kwargs.get("alpha", 1) != 1):
        # Gradients are added in no fixed order, and a scaled term may be rounded or not.
        return scattering(call) + _rounded_apart(call)
    is_half = dtype.itemsize == 2
    if is_half and any(_loses_digits(x, dtype) for x in call.args):
        return _rounded(call, _spread(call), inexact=True)
    if not (bounds.in_gradient or (bounds.may_attend if is_half else call.name == "mul")):
        return selecting(call)
    inexact = (_distance(call.wide(), call.result.double()) + _distance(call.wide(), call.wide().float())) > 0
    return _rounded(call, _spread(call), inexact) if call.errors or inexact.any() else None


def _loses_digits(x, dtype):
    """Whether it is a scalar that half precision cannot hold. Some of PyTorch's operations round it first."""
    if not isinstance(x, int | float) and getattr(x, "ndim", 1):
        return False
    exact = torch.as_tensor(x, dtype=torch.float64)
    return bool(_distance(exact.to(dtype).double(), exact) > 0)


def _rounded_apart(call):
    """The terms of a composite's second gradient may each be rounded to its operand's dtype before they meet."""
    if not call.bounds.in_second_gradient or call.result.dtype is not torch.float32:
        return 0
    largest = call.on(call.largest).nan_to_num(INF, INF)
    return sum(epsilon(dtype) * largest for dtype in call.bounds.widened if dtype.itemsize == 2)


def _truncation(call):
    """C leaves the cast of a float undefined if the integer type cannot hold it."""
    if call.result.dtype is torch.bool or not call.numbers:
        return jumping(call)
    wide, limits = call.wide(), torch.iinfo(call.result.dtype)
    return anything_where(~((wide > limits.min - 1.0) & (wide < limits.max + 1.0)) | (_spread(call) > 0))


def elementary(call):
    """OpenCL, which promises the least, allows these up to 16 units in the last place."""
    own = 16 * epsilon(widened(call.result.dtype)) * _magnitude(call.wide())
    error = _rounded(call, _spread(call) + own, call.wide().isfinite())
    divisor = call.args[call.name == "div"]
    has_pole = call.name in ("div", "reciprocal", "rsqrt") or (call.name == "pow" and call.args[1] < 0)
    if has_pole and isinstance(divisor, torch.Tensor):
        reach = call.error(divisor)
        error = error + anything_where(
            (divisor.double().abs() <= reach) & ((reach > 0) | (not call.bounds.is_signed(divisor)))
        )
    if call.name in ("sin", "cos"):
        error = error + call.error(call.args[0])  # a turning point may lie between the ends
    return error


def moving(call):
    """Each element of the result is one of an operand, or a given number."""
    if not any(id(x) in call.errors for x in call.numbers):
        return None
    has_number = call.name in WITH_NUMBER and isinstance(call.args[-1], int | float)
    error = call.on(call.error, args=(*call.args[:-1], 0) if has_number else None)
    is_cast = any(x.dtype is not call.result.dtype for x in call.numbers)
    return _rounded(call, error) if is_cast else error


def extreme(call):
    """A maximum moves no further than any of its candidates does. Its position may be anywhere."""
    if not any(id(x) in call.errors for x in call.numbers):
        return None
    if not call.result.is_floating_point():
        return torch.tensor(INF)
    return call.on(call.error, LARGEST[call.name]) if call.name in LARGEST else call.error(call.args[0]).max()


def _steps_in_one(x):
    """The power of 2 that makes all finite elements integers."""
    x = _magnitude(x)
    return next((steps for steps in (1, 4, 16, 256, 4096) if not (x * steps).frac().any()), INF)


def summing(call, is_exact=True, is_widened=True):
    """Sums of products, in any order. They are exact if the sum of the terms' magnitudes is."""
    if not call.result.is_floating_point():
        return torch.tensor(INF)  # some of its integers came from rounded values
    unit = epsilon(widened(call.result.dtype) if is_widened else call.result.dtype)
    magnitude, wide = call.on(_magnitude), call.wide()
    largest = call.on(call.largest).nan_to_num(INF, INF) if call.errors else magnitude
    error = (largest - magnitude).abs()
    in_attention = call.bounds.in_gradient and call.bounds.may_attend and call.name in ("mm", "bmm")
    if in_attention:
        error = error + epsilon(call.result.dtype) * largest  # attention gets a row's total from its rounded result
    steps = math.prod(map(_steps_in_one, call.numbers)) if is_exact and not call.errors else INF
    if (rounds := largest * steps * unit > 1).any():
        error = error + rounds * unit * largest * (2 + _roundings(call, is_widened, steps))
    error = torch.where(wide.isfinite() | (largest == INF), error.nan_to_num(INF, INF), 0)
    error = _rounded(call, error, _distance(wide, call.result.double()) > 0)
    error = error + anything_where(
        largest > torch.finfo(widened(call.result.dtype) if is_widened else call.result.dtype).max
    )
    if in_attention and call.bounds.in_second_gradient and torch.float16 in call.bounds.widened:
        # Terms that have cancelled by now may meet only later, and overflow first. Their size shows in the error.
        error = error + anything_where(error > epsilon(torch.float16) * torch.finfo(torch.float16).max)
    if (call.errors or in_attention) and not wide.isfinite().all():
        # Attention's gradient may skip the terms that are masked out, whatever they hold.
        error = error + anything_where(~wide.isfinite() & ~(_meets_nan(call) & (not in_attention)))
    return error


def _roundings(call, is_widened, steps):
    """Long sums are blocked and their errors partly cancel, but a scatter may add one term at a time.

    So may a product. If its terms have few digits, their roundings are ties, which can all go one way.
    """
    terms = call.on(_ones)
    if not is_widened:
        return terms
    may_tie = len(call.numbers) > 1 and steps < INF
    return (2 * terms.sqrt()).maximum(may_tie * terms / 2)


def _ones(x):
    return torch.ones(x.shape, dtype=torch.float64)


def _meets_nan(call):
    """Where some term has a NaN, and no factor that may or may not be zero."""

    def is_sure(x):
        return (~(x.abs() <= call.error(x)) | (call.error(x) == 0)).double()

    return call.on(is_sure) > call.on(lambda x: is_sure(x) * ~x.isnan())


averaging = functools.partial(summing, is_exact=False)
scattering = functools.partial(summing, is_widened=False)


def convolving(call):
    """Padding may be skipped or be multiplied as zeros, which differs if the other factor is not finite.

    A transposed convolution, which gradients are too, also pads its kernel.
    """
    factors = call.numbers if call.bounds.in_gradient or call.args[6] else call.numbers[1:2]
    is_finite = all(x.isfinite().all() and call.error(x).isfinite().all() for x in factors)
    return summing(call) if is_finite else torch.tensor(INF)


FILLS = {"arange", "empty", "full", "ones", "scalar_tensor", "zero", "zeros", "_efficientzerotensor"}
FILLS |= {"empty_like", "empty_strided", "full_like", "ones_like", "zeros_like"}
FILLS |= {"_new_zeros_with_same_feature_meta", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
PRODUCTS = {"addmm", "bmm", "convolution", "dot", "mm", "mul", "mv"}
PLAIN_MOVES = {"cat", "clone", "constant_pad_nd", "flip", "repeat", "roll", "stack", "tril"}
WITH_NUMBER = {"constant_pad_nd", "fill", "index_fill", "masked_fill", "scatter"}
LARGEST = {"amax": "amax", "amin": "amax", "max": "max", "min": "max", "max_pool2d_with_indices": None}
POINTWISE_RULES = (selecting, jumping, equality, arithmetic, elementary)
_NAMES = {
    selecting: """abs ceil clamp clamp_max clamp_min floor ge gt isnan le lt maximum minimum nan_to_num neg relu round
        sgn sign threshold_backward trunc""",
    jumping: """bitwise_and bitwise_not bitwise_or bitwise_xor floor_divide fmod logical_and logical_not logical_or
        remainder""",
    equality: "eq ne",
    arithmetic: "add alias mul rsub sub",
    elementary: "cos div erf exp log log1p pow reciprocal rsqrt sigmoid sigmoid_backward sin sqrt tanh tanh_backward",
    moving: """cat clone constant_pad_nd diagonal_backward embedding fill flip gather index index_fill index_select
        masked_fill reflection_pad1d repeat replication_pad1d roll scatter select_backward slice_backward stack take
        tril triu where""",
    extreme: "all amax amin any argmax argmin max max_pool2d_with_indices min sort",
    summing: "addmm bmm cumsum dot mm mv sum",
    averaging: "avg_pool2d mean",
    scattering: """_index_put_impl embedding_dense_backward index_add index_put max_pool2d_with_indices_backward
        reflection_pad1d_backward put replication_pad1d_backward scatter_add unfold_backward""",
    functools.partial(scattering, is_exact=False): "avg_pool2d_backward",
    convolving: "convolution convolution_backward",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
KEEP_SIGNS = {name for name, rule in RULES.items() if rule in (arithmetic, moving)}
KEEP_SIGNS |= {"abs", "ceil", "floor", "neg", "round", "trunc"}
