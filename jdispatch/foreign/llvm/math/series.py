"""Derives the constants and polynomials of the formulas, in decimal arithmetic.

Each polynomial is the shortest one that adds less than `2**-bits` to its function's relative error.
"""

import decimal
import functools
import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_NODES = 48


def _inverse_series(n: int, sign: int) -> Fraction:
    """`atan(1 / n)` if `sign` is -1, and `atanh(1 / n)` if it is 1, to some 1,400 bits."""
    one = 1 << 1408
    return Fraction(
        sum(sign**k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(450)), one
    )


PI = 16 * _inverse_series(5, -1) - 4 * _inverse_series(239, -1)
LN2 = 2 * _inverse_series(3, 1)


def split(number: Fraction, bits: int, count: int) -> list[float]:
    """`count` floats that add up to `number`. All but the last have at most `bits` bits."""
    if count == 1:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    head = round(number / unit) * unit
    return [float(head), *split(number - head, bits, count - 1)]


def _sum(first: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """The series in which term `k` is `ratio(k)` times the one before."""
    total = term = first
    for k in itertools.count(1):
        term *= ratio(k)
        if total + term == total:
            break
        total += term
    return total


Target = Callable[[Decimal], tuple[Decimal, Decimal]]
"""Gives the value to fit, and the relative error in the result for each unit of error in it."""


def _fitted(low: float, high: float) -> Callable[[Target], Callable[[int], list[float]]]:
    def decorate(target: Target) -> Callable[[int], list[float]]:
        @functools.cache
        def coefficients(bits: int) -> list[float]:
            with decimal.localcontext(decimal.Context(prec=40)):
                return _fit(target, low, high, Decimal(2) ** -bits)

        return coefficients

    return decorate


def _fit(target: Target, low: float, high: float, tolerance: Decimal) -> list[float]:
    """Weighted least squares at Chebyshev's nodes, one orthogonal polynomial at a time."""
    spread = (math.sin(math.pi * (i + 0.5) / (2 * _NODES)) ** 2 for i in range(_NODES))
    nodes = [Decimal(f"{low + (high - low) * at:.9g}") for at in spread]
    values, weights = zip(*map(target, nodes))

    def dot(a: list[Decimal], b: list[Decimal]) -> Decimal:
        return sum((x * y for x, y in zip(a[:_NODES], b)), Decimal(0))

    def without(a: list[Decimal], b: list[Decimal]) -> list[Decimal]:
        share = dot(a, b) / dot(b, b)
        return [x - share * y for x, y in zip(a, b)]

    # A polynomial is a list: its weighted values at the nodes, then its coefficients.
    zeros = [Decimal(0)] * _NODES
    error = [-value * weight for value, weight in zip(values, weights)] + zeros
    basis = [[*weights, Decimal(1), *zeros[1:]]]
    while max(map(abs, (error := without(error, basis[-1]))[:_NODES])) > tolerance:
        times_x = [x * y for x, y in zip(nodes, basis[-1])] + [zeros[0], *basis[-1][_NODES:-1]]
        basis.append(functools.reduce(without, basis[-2:], times_x))
    return [float(coefficient) for coefficient in error[_NODES : _NODES + len(basis)]]


def _exp_tail(r: Decimal) -> Decimal:
    return _sum(Decimal("0.5"), lambda k: r / (k + 2))


@_fitted(-0.347, 0.347)
def exp(r: Decimal) -> tuple[Decimal, Decimal]:
    """`exp(r) = 1 + r + r**2 * P(r)`."""
    return _exp_tail(r), r * r / r.exp()


@_fitted(-0.347, 0.347)
def expm1(r: Decimal) -> tuple[Decimal, Decimal]:
    """`expm1(r) = r + r**2 * P(r)`."""
    return _exp_tail(r), r * r / abs(r.exp() - 1)


@_fitted(0, 0.0295)
def log(z: Decimal) -> tuple[Decimal, Decimal]:
    """`2 * atanh(s) = 2 * s + s**3 * P(z)`, where `z = s**2`."""
    return _sum(Decimal(2) / 3, lambda k: z * (2 * k + 1) / (2 * k + 3)), z / 2


@_fitted(0, 0.0295)
def log_tail(z: Decimal) -> tuple[Decimal, Decimal]:
    """`2 * atanh(s) = 2 * s + 2 / 3 * s**3 + s**5 * P(z)`."""
    return _sum(Decimal(2) / 5, lambda k: z * (2 * k + 3) / (2 * k + 5)), z * z / 2


@_fitted(0, 0.62)
def sin(z: Decimal) -> tuple[Decimal, Decimal]:
    """`sin(r) = r + r**3 * P(z)`, where `z = r**2`."""
    return _sum(Decimal(-1) / 6, lambda k: -z / ((2 * k + 2) * (2 * k + 3))), z


@_fitted(0, 0.62)
def cos(z: Decimal) -> tuple[Decimal, Decimal]:
    """`cos(r) = 1 + z * P(z)`."""
    return _sum(Decimal(-1) / 2, lambda k: -z / ((2 * k + 1) * (2 * k + 2))), z


@_fitted(0, 1)
def atan(z: Decimal) -> tuple[Decimal, Decimal]:
    """`atan(t) = t + t**3 * P(z)`, where `z = t**2`. Euler's series converges up to 1."""
    ratio = _sum(1 / (1 + z), lambda k: 2 * k * z / ((2 * k + 1) * (1 + z)))
    return (ratio - 1) / z, z / ratio


@_fitted(0, 0.0301)
def tanh(z: Decimal) -> tuple[Decimal, Decimal]:
    """`tanh(r) = r + r**3 * P(z)`, where `z = r**2`."""
    grown = (2 * z.sqrt()).exp()
    return ((grown - 1) / (grown + 1) / z.sqrt() - 1) / z, z


def _half_root_pi() -> Decimal:
    return (Decimal(PI.numerator) / PI.denominator).sqrt() / 2


def _erf(x: Decimal) -> Decimal:
    return _sum(x / _half_root_pi(), lambda k: 2 * x * x / (2 * k + 1)) * (-x * x).exp()


@_fitted(0, 15.6)
def short_erf(z: Decimal) -> tuple[Decimal, Decimal]:
    """`erf(x) = u / sqrt(u**2 + pi / 4)`, where `u = x + x**3 * P(z)` and `z = x**2`."""
    value = _erf(z.sqrt())
    ratio = value / (1 - value**2).sqrt() * _half_root_pi() / z.sqrt()
    return (ratio - 1) / z, z / ratio * (1 - value**2)


# From here on, `erf` of a double rounds to 1.
ERF_LIMIT = 5.95


@_fitted(0, ERF_LIMIT)
def erf(x: Decimal) -> tuple[Decimal, Decimal]:
    """`erf(x) = -expm1(-x - x * P(x))`."""
    value = _erf(x)
    return -(1 - value).ln() / x - 1, x * (1 - value) / value
