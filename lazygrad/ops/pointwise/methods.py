"""The elementwise methods and operators of `Tensor`."""

from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.base import TensorBase
from lazygrad.ops.pointwise import arithmetic, elementary, logic, powers, rounding, selection, special
from lazygrad.ops.pointwise.define import augmented, factor_first, operator, reflected


class PointwiseMethods(TensorBase):
    absolute = abs = __abs__ = arithmetic.absolute
    absolute_ = abs_ = inplace(arithmetic.absolute)
    add = arithmetic.add
    add_ = factor_first(inplace(arithmetic.add), "alpha", 1)
    addcdiv = arithmetic.addcdiv
    addcdiv_ = factor_first(inplace(arithmetic.addcdiv), "value", 2)
    addcmul = arithmetic.addcmul
    addcmul_ = factor_first(inplace(arithmetic.addcmul), "value", 2)
    div = divide = arithmetic.div
    div_ = divide_ = inplace(arithmetic.div)
    floor_divide = arithmetic.floor_divide
    floor_divide_ = inplace(arithmetic.floor_divide)
    fmod = arithmetic.fmod
    fmod_ = inplace(arithmetic.fmod)
    lerp = arithmetic.lerp
    lerp_ = inplace(arithmetic.lerp)
    mul = multiply = arithmetic.mul
    mul_ = multiply_ = inplace(arithmetic.mul)
    neg = negative = __neg__ = arithmetic.neg
    neg_ = negative_ = inplace(arithmetic.neg)
    positive = __pos__ = arithmetic.positive
    remainder = arithmetic.remainder
    remainder_ = inplace(arithmetic.remainder)
    sub = subtract = arithmetic.sub
    sub_ = subtract_ = factor_first(inplace(arithmetic.sub), "alpha", 1)
    true_divide = arithmetic.true_divide
    true_divide_ = inplace(arithmetic.true_divide)

    acos = arccos = elementary.acos
    acos_ = arccos_ = inplace(elementary.acos)
    acosh = arccosh = elementary.acosh
    acosh_ = arccosh_ = inplace(elementary.acosh)
    asin = arcsin = elementary.asin
    asin_ = arcsin_ = inplace(elementary.asin)
    asinh = arcsinh = elementary.asinh
    asinh_ = arcsinh_ = inplace(elementary.asinh)
    atan = arctan = elementary.atan
    atan_ = arctan_ = inplace(elementary.atan)
    atan2 = arctan2 = elementary.atan2
    atan2_ = arctan2_ = inplace(elementary.atan2)
    atanh = arctanh = elementary.atanh
    atanh_ = arctanh_ = inplace(elementary.atanh)
    copysign = elementary.copysign
    copysign_ = inplace(elementary.copysign)
    cos = elementary.cos
    cos_ = inplace(elementary.cos)
    cosh = elementary.cosh
    cosh_ = inplace(elementary.cosh)
    deg2rad = elementary.deg2rad
    deg2rad_ = inplace(elementary.deg2rad)
    erf = elementary.erf
    erf_ = inplace(elementary.erf)
    erfc = elementary.erfc
    erfc_ = inplace(elementary.erfc)
    erfinv = elementary.erfinv
    erfinv_ = inplace(elementary.erfinv)
    exp = elementary.exp
    exp_ = inplace(elementary.exp)
    exp2 = elementary.exp2
    exp2_ = inplace(elementary.exp2)
    expm1 = elementary.expm1
    expm1_ = inplace(elementary.expm1)
    hypot = elementary.hypot
    hypot_ = inplace(elementary.hypot)
    log = elementary.log
    log_ = inplace(elementary.log)
    log10 = elementary.log10
    log10_ = inplace(elementary.log10)
    log1p = elementary.log1p
    log1p_ = inplace(elementary.log1p)
    log2 = elementary.log2
    log2_ = inplace(elementary.log2)
    logaddexp = elementary.logaddexp
    logit = elementary.logit
    logit_ = inplace(elementary.logit)
    rad2deg = elementary.rad2deg
    rad2deg_ = inplace(elementary.rad2deg)
    reciprocal = elementary.reciprocal
    reciprocal_ = inplace(elementary.reciprocal)
    rsqrt = elementary.rsqrt
    rsqrt_ = inplace(elementary.rsqrt)
    sigmoid = elementary.sigmoid
    sigmoid_ = inplace(elementary.sigmoid)
    sin = elementary.sin
    sin_ = inplace(elementary.sin)
    sinh = elementary.sinh
    sinh_ = inplace(elementary.sinh)
    sqrt = elementary.sqrt
    sqrt_ = inplace(elementary.sqrt)
    tan = elementary.tan
    tan_ = inplace(elementary.tan)
    tanh = elementary.tanh
    tanh_ = inplace(elementary.tanh)
    xlogy = elementary.xlogy
    xlogy_ = inplace(elementary.xlogy)

    bitwise_and = logic.bitwise_and
    bitwise_and_ = inplace(logic.bitwise_and)
    bitwise_left_shift = logic.bitwise_left_shift
    bitwise_left_shift_ = inplace(logic.bitwise_left_shift)
    bitwise_not = __invert__ = logic.bitwise_not
    bitwise_not_ = inplace(logic.bitwise_not)
    bitwise_or = logic.bitwise_or
    bitwise_or_ = inplace(logic.bitwise_or)
    bitwise_right_shift = logic.bitwise_right_shift
    bitwise_right_shift_ = inplace(logic.bitwise_right_shift)
    bitwise_xor = logic.bitwise_xor
    bitwise_xor_ = inplace(logic.bitwise_xor)
    eq = logic.eq
    eq_ = inplace(logic.eq)
    ge = greater_equal = logic.ge
    ge_ = greater_equal_ = inplace(logic.ge)
    gt = greater = logic.gt
    gt_ = greater_ = inplace(logic.gt)
    isclose = logic.isclose
    isfinite = logic.isfinite
    isinf = logic.isinf
    isnan = logic.isnan
    isneginf = logic.isneginf
    isposinf = logic.isposinf
    le = less_equal = logic.le
    le_ = less_equal_ = inplace(logic.le)
    logical_and = logic.logical_and
    logical_and_ = inplace(logic.logical_and)
    logical_not = logic.logical_not
    logical_not_ = inplace(logic.logical_not)
    logical_or = logic.logical_or
    logical_or_ = inplace(logic.logical_or)
    logical_xor = logic.logical_xor
    logical_xor_ = inplace(logic.logical_xor)
    lt = less = logic.lt
    lt_ = less_ = inplace(logic.lt)
    ne = not_equal = logic.ne
    ne_ = not_equal_ = inplace(logic.ne)
    signbit = logic.signbit

    float_power = powers.float_power
    float_power_ = inplace(powers.float_power)
    ldexp = powers.ldexp
    ldexp_ = inplace(powers.ldexp)
    pow = powers.pow
    pow_ = inplace(powers.pow)
    square = powers.square
    square_ = inplace(powers.square)

    ceil = rounding.ceil
    ceil_ = inplace(rounding.ceil)
    floor = rounding.floor
    floor_ = inplace(rounding.floor)
    frac = rounding.frac
    frac_ = inplace(rounding.frac)
    round = rounding.round
    round_ = inplace(rounding.round)
    sign = sgn = rounding.sign
    sign_ = sgn_ = inplace(rounding.sign)
    trunc = fix = rounding.trunc
    trunc_ = fix_ = inplace(rounding.trunc)

    clamp = clip = selection.clamp
    clamp_ = clip_ = inplace(selection.clamp)
    clamp_max = selection.clamp_max
    clamp_max_ = inplace(selection.clamp_max)
    clamp_min = selection.clamp_min
    clamp_min_ = inplace(selection.clamp_min)
    fmax = selection.fmax
    fmin = selection.fmin
    masked_fill = selection.masked_fill
    masked_fill_ = inplace(selection.masked_fill)
    maximum = selection.maximum
    minimum = selection.minimum
    nan_to_num = selection.nan_to_num
    nan_to_num_ = inplace(selection.nan_to_num)
    where = selection.where_method

    __add__ = operator(arithmetic.plus)
    __radd__ = reflected(arithmetic.plus)
    __sub__ = operator(arithmetic.minus)
    __rsub__ = reflected(arithmetic.minus)
    __mul__ = operator(arithmetic.times)
    __rmul__ = reflected(arithmetic.times)
    __truediv__ = operator(arithmetic.over, divides=True)
    __rtruediv__ = reflected(arithmetic.over, divides=True)
    __floordiv__ = operator(arithmetic.floor_divide)
    __rfloordiv__ = reflected(arithmetic.floor_divide)
    __mod__ = operator(arithmetic.remainder)
    __rmod__ = reflected(arithmetic.remainder)
    __pow__ = operator(powers.pow)
    __rpow__ = reflected(powers.pow)
    __and__ = operator(logic.both)
    __rand__ = reflected(logic.both)
    __or__ = operator(logic.either)
    __ror__ = reflected(logic.either)
    __xor__ = operator(logic.one_of)
    __rxor__ = reflected(logic.one_of)
    __lshift__ = operator(logic.bitwise_left_shift)
    __rlshift__ = reflected(logic.bitwise_left_shift)
    __rshift__ = operator(logic.bitwise_right_shift)
    __rrshift__ = reflected(logic.bitwise_right_shift)
    __iadd__ = augmented(inplace(arithmetic.add))
    __isub__ = augmented(inplace(arithmetic.sub))
    __ifloordiv__ = augmented(floor_divide_)
    __imul__ = augmented(multiply_)
    __imod__ = augmented(remainder_)
    __itruediv__ = augmented(true_divide_)
    __iand__ = augmented(bitwise_and_)
    __ilshift__ = augmented(bitwise_left_shift_)
    __ior__ = augmented(bitwise_or_)
    __irshift__ = augmented(bitwise_right_shift_)
    __ixor__ = augmented(bitwise_xor_)
    __ipow__ = augmented(pow_)
    __eq__ = operator(logic.equal_to)  # type: ignore[assignment]
    __ne__ = operator(logic.unequal_to)  # type: ignore[assignment]
    __lt__ = operator(logic.below)
    __le__ = operator(logic.at_most)
    __gt__ = operator(logic.above)
    __ge__ = operator(logic.at_least)
    __hash__ = object.__hash__

    digamma = special.digamma
    digamma_ = inplace(special.digamma)
    heaviside = special.heaviside
    heaviside_ = inplace(special.heaviside)
    lgamma = special.lgamma
    lgamma_ = inplace(special.lgamma)
    logaddexp2 = special.logaddexp2
    nextafter = special.nextafter
    nextafter_ = inplace(special.nextafter)
    sinc = special.sinc
    sinc_ = inplace(special.sinc)
