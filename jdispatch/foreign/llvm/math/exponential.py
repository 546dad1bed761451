"""Exponentials, logarithms, and the functions that are made of them."""

import math
from fractions import Fraction

from llvmlite import ir

from jdispatch.foreign.llvm.math import series
from jdispatch.foreign.llvm.math.values import (
    Value,
    at_least,
    at_most,
    fma,
    horner,
    inlined,
    polynomial,
    rounded,
    where,
)


def _bits(x: Value) -> int:
    """How exact a polynomial must be to cost less than half an ulp."""
    return int(x.info.nmant) + 2


def _ln2(x: Value) -> list[float]:
    """`log(2)` in two parts, the first so short that its product with an exponent is exact."""
    return series.split(series.LN2, x.info.nmant + 1 - x.info.nexp, 2)


def _reduce(x: Value) -> tuple[Value, Value]:
    """`n` in the place of an exponent, and a small `r`, such that `exp(x) = 2**n * exp(r)`."""
    n, integer = rounded(x, 1 / series.LN2)
    high, low = _ln2(x)
    return integer << x.info.nmant, fma(n, -low, fma(n, -high, x))


def _scaled_exp(x: Value, exponent: Value, r: Value, bits: int) -> Value:
    """`exp(x)`, given its reduction."""
    near_one = fma(r * r, polynomial(r, series.exp(bits)), r) + 1
    result = x.with_bits(near_one.bits + exponent)
    result = where(x < _just_inside(x, x.info.tiny), 0, result)
    return where(x <= _just_inside(x, x.info.max), result, x + math.inf)


def _just_inside(x: Value, limit: float) -> float:
    """The last float whose exponential has not passed `limit`."""
    exact = math.log(limit)
    unit = 2.0 ** (math.frexp(exact)[1] - 1 - x.info.nmant)
    return math.trunc(exact / unit) * unit


@inlined
def exp(x: Value) -> Value:
    return _scaled_exp(x, *_reduce(x), _bits(x))


def _small_expm1(r: Value) -> Value:
    return fma(r * r, polynomial(r, series.expm1(_bits(r))), r)


@inlined
def expm1(x: Value) -> Value:
    exponent, r = _reduce(at_least(x, -50))
    # The scale itself can overflow where the result does not.
    half_scale = x.with_bits(exponent + x.like(0.5).bits)
    result = fma(half_scale, _small_expm1(r), half_scale - 0.5) * 2
    result = where(abs(x) < x.info.eps / 4, x, result)
    return where(x <= _just_inside(x, x.info.max), result, x + math.inf)


def _power_of_two(x: Value, factor: Fraction) -> tuple[Value, Value]:
    """The integer `n` nearest to a moderate `x * factor`, and `2**n`."""
    n, integer = rounded(x, factor, x.info.maxexp - 1)
    return n, x.with_bits(integer << x.info.nmant)


@inlined
def exp_nonpositive(x: Value) -> Value:
    """Nothing overflows here, and one part of `log(2)` costs no more digits than rounding `x`."""
    # At this limit the exponent's bits are all zero, and so is the result.
    x = at_least(x, math.ceil((1 - x.info.maxexp) * series.LN2))
    n, scale = _power_of_two(x, 1 / series.LN2)
    return horner(fma(n, -series.LN2, x), [1, 1, *series.exp(x.info.nmant)]) * scale


@inlined
def tanh(x: Value) -> Value:
    """From the sum of two angles, of which the larger has the tangent `(2**n - 1) / (2**n + 1)`."""
    x = at_least(at_most(x, 20), -20)
    n, scale = _power_of_two(x, 2 / series.LN2)
    r = fma(n, -series.LN2 / 2, x)
    small = r * horner(r * r, [1, *series.tanh(_bits(x))])
    less, more = 1 - scale, scale + 1  # With these signs, -0.0 stays what it is.
    return fma(more, small, -less) / fma(-less, small, more)


@inlined
def erf(x: Value) -> Value:
    if x.info.bits == 32:  # For doubles, this polynomial would be too long.
        x = at_least(at_most(x, 4.5), -4.5)
        z = x * x
        u = fma(x * z, horner(z, series.short_erf(_bits(x))), x)
        return u / fma(u, u, math.pi / 4).intrinsic("sqrt")
    negative = -at_most(abs(x), series.ERF_LIMIT)
    slope = polynomial(negative, [c * (-1) ** k for k, c in enumerate(series.erf(_bits(x)))])
    exponent = fma(negative, slope, negative)
    n, scale = _power_of_two(exponent, 1 / series.LN2)
    return fma(scale, _small_expm1(fma(n, -series.LN2, exponent)), scale - 1).intrinsic(
        "copysign", x
    )


def _exponent(x: Value) -> Value:
    """The `e` that brings a positive `x / 2**e` between `sqrt(1 / 2)` and `sqrt(2)`."""
    return (x.bits - x.like(math.sqrt(0.5)).bits) >> x.info.nmant


def _unscaled(x: Value, e: Value) -> Value:
    return x.with_bits(x.bits - (e << x.info.nmant))


def _as_float(e: Value, like: Value) -> Value:
    # Before AVX-512, only 32-bit integers convert in one instruction.
    return e.cast("trunc", ir.IntType(32)).cast("sitofp", like.lane)


def _log(e: Value, f: Value, bits: int) -> Value:
    """`log(2**e * (1 + f))`, from `log(1 + f) = 2 * atanh(s)` and `2 * s = f - s * f`."""
    n, s, (high, low) = _as_float(e, f), f / (f + 2), _ln2(f)
    z = s * s
    small = fma(s, fma(z, polynomial(z, series.log(bits)), -f), n * low)
    return fma(n, high, f + small)


def _log_in_range(x: Value, result: Value) -> Value:
    result = where(x < x.info.tiny, where(x > -x.info.tiny, x.like(-math.inf), math.nan), result)
    return where(x < math.inf, result, x)


@inlined
def log(x: Value) -> Value:
    e = _exponent(x)
    return _log_in_range(x, _log(e, _unscaled(x, e) - 1, _bits(x)))


@inlined
def log1p(x: Value) -> Value:
    e = _exponent(x + 1)
    # Scaling the two terms apart keeps the digits that `x + 1` rounds away.
    f = _unscaled(x, e) + (_unscaled(x.like(1), at_most(e, 100)) - 1)
    return where(x.equals(0), x, _log_in_range(x + 1, _log(e, f, _bits(x))))


def _head(x: Value, bits: int) -> Value:
    """The leading bits of `x`. Products of such short numbers are exact."""
    return x.with_bits(x.bits & -(1 << (x.info.nmant + 1 - bits)))


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a double to some 64 bits: a head of 26 bits, and the rest."""
    e = _exponent(x)
    n, f = _as_float(e, x), _unscaled(x, e) - 1
    inverse = x.like(1) / (f + 2)
    s = f * inverse
    s_head, f_head = _head(s, 13), _head(f, 26)
    s_rest = fma(-s_head, f - f_head, fma(-s_head, f_head, fma(s_head, -2, f))) * inverse
    z, cube = s * s, s_head * s_head * s_head
    cube_rest = s_rest * fma(s_head, s + s_head, z)
    ln2, two_thirds = _ln2(x), series.split(Fraction(2, 3), 14, 2)
    rest = fma(n, ln2[1], fma(cube, two_thirds[1], cube_rest * (2 / 3)))
    rest = fma(z * z * s, polynomial(z, series.log_tail(65)), fma(s_rest, 2, rest))
    total = n * ln2[0]
    for term in (s_head * 2, cube * two_thirds[0]):
        before, total = total, total + term
        rest += (before - total) + term
    head = _head(total + rest, 26)
    return head, (total - head) + rest


def _positive_pow(x: Value, y: Value) -> Value:
    """`exp(y * log(x))`, where the product needs as many extra bits as an exponent has."""
    if x.info.bits == 32:
        e = _exponent(x)
        f, wide = (value.cast("fpext", ir.DoubleType()) for value in (_unscaled(x, e) - 1, y))
        product = wide * _log(e, f, 33)
        return _scaled_exp(product, *_reduce(product), 26).cast("fptrunc", x.lane)
    (log_head, log_rest), y_head, (high, low) = _long_log(x), _head(y, 26), _ln2(x)
    head, rest = y_head * log_head, fma(y - y_head, log_head, y * log_rest)
    n, integer = rounded(head + rest, 1 / series.LN2)
    r = fma(n, -high, head) + fma(n, -low, rest)
    return _scaled_exp(head + rest, integer << x.info.nmant, r, _bits(x))


@inlined
def pow(x: Value, y: Value) -> Value:
    size, power = abs(x), abs(y)
    result = _positive_pow(size, at_least(at_most(y, 2.0**70), -(2.0**70)))
    is_zero, is_infinite = size < x.info.tiny, size.equals(math.inf)
    result = where(is_zero | is_infinite, where(is_zero ^ (y < 0), x.like(0), math.inf), result)

    # From here on every float is an integer, and its last bit is worth 1 or more.
    integers = 2.0**x.info.nmant
    shifter = where(power < integers, x.like(integers), 0)
    is_integer = ((power + shifter) - shifter).equals(power)
    sign = x.bits & ((power + shifter).bits << (x.info.bits - 1))
    result = where(is_integer & (power < 2 * integers), x.with_bits(result.bits | sign), result)
    is_complex = (x < 0) & ~(is_integer | is_zero | is_infinite)
    result = where(x.equals(x) & y.equals(y) & ~is_complex, result, math.nan)
    return where(x.equals(1) | y.equals(0), 1, result)
