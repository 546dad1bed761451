"""Sine, cosine and the angle of a point."""

import itertools
import math

from jdispatch.foreign.llvm.math import series
from jdispatch.foreign.llvm.math.values import (
    Value,
    fma,
    inlined,
    polynomial,
    rarely,
    rounded,
    where,
)

# Up to `2**bits`, by the width of the float, four parts of pi / 2 reduce an angle well enough.
_MODERATE_BITS = {32: 12, 64: 23}


def _reduce(angle: Value) -> tuple[Value, Value]:
    """`n` and `r` with `angle = n * pi / 2 + r`, for no negative angle. Two bits of `n` count."""
    bits = _MODERATE_BITS[angle.info.bits]
    n, integer = rounded(angle, 2 / series.PI)
    r = angle
    for part in series.split(series.PI / 2, angle.info.nmant + 1 - bits, 4):
        r = fma(n, -part, r)
    quadrant, r = rarely(angle >= 2.0**bits, reduce_huge, angle, (angle.with_bits(integer), r))
    return quadrant.bits, r


def reduce_huge(angle: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: an integer product with those bits of `2 / pi` that matter.

    Earlier bits add whole turns, and later ones too little. The quadrant is in a float's bits.
    """
    width, fraction_bits = angle.info.bits, angle.info.nmant
    mantissa = angle.bits & ((1 << fraction_bits) - 1) | (1 << fraction_bits)
    first, second, third = _window(angle)
    # The two words of the product that hold the quadrant, in the top two bits, and the fraction.
    middle, carried = mantissa * second, _high_product(mantissa, third)
    low = middle + carried
    carry = (middle & ~low).unsigned_shift(width - 1)
    # Counting `low` as signed keeps the two words from cancelling each other.
    high = mantissa * first + _high_product(mantissa, second) + carry - (low >> (width - 1))
    quadrant = (high + (1 << (width - 3))) >> (width - 2)
    high, low = (x.cast("sitofp", angle.lane) for x in (high - (quadrant << (width - 2)), low))
    unit, unit_rest = series.split(series.PI / 2 ** (width - 1), fraction_bits + 1, 2)
    r = fma(high, unit, fma(high, unit_rest, low * (unit / 2**width)))
    return angle.with_bits(quadrant), where(angle < math.inf, r, math.nan)


def _window(angle: Value) -> list[Value]:
    """Three words of `2 / pi`, from the bit whose product with the angle's last bit is 2."""
    info = angle.info
    width, least = info.bits, _MODERATE_BITS[info.bits]
    start = (angle.bits >> info.nmant) - (info.maxexp - 1 + least)
    stages = ((info.maxexp - least) // width).bit_length()
    count = 2**stages + 3
    digits = int(2 / series.PI * 2 ** (least - info.nmant - 2 + count * width))
    words = [start.like(digits >> (width * i) & (2**width - 1)) for i in reversed(range(count))]
    # Selections stand in for a table, since gathers are slow even when no lane needs them.
    for step in (2**stage for stage in reversed(range(stages))):
        stays = (start & (step * width)).equals(0)
        words = [where(stays, near, far) for near, far in zip(words, words[step:])]
    return [word.intrinsic("fshl", after, start) for word, after in itertools.pairwise(words)]


def _high_product(mantissa: Value, word: Value) -> Value:
    """The upper word of an unsigned product, from half words, which vector units can multiply."""
    half = word.lane.width // 2
    (a, b), (c, d) = ((x.unsigned_shift(half), x & (2**half - 1)) for x in (mantissa, word))
    cross = b * c
    middle = a * d + (cross & (2**half - 1)) + (b * d).unsigned_shift(half)
    return a * c + cross.unsigned_shift(half) + middle.unsigned_shift(half)


def _sine(quadrant: Value, r: Value) -> Value:
    z, bits = r * r, r.info.nmant + 2
    sine = fma(r * z, polynomial(z, series.sin(bits)), r)
    cosine = fma(z, polynomial(z, series.cos(bits + 1)), 1)
    result = where((quadrant & 1).equals(0), sine, cosine)
    return _times_sign(result, quadrant << (r.info.bits - 2))


def _times_sign(x: Value, integer: Value) -> Value:
    return x.with_bits(x.bits ^ (integer & -(1 << (x.info.bits - 1))))


@inlined
def sin(x: Value) -> Value:
    return _times_sign(_sine(*_reduce(abs(x))), x.bits)


@inlined
def cos(x: Value) -> Value:
    quadrant, r = _reduce(abs(x))
    return _sine(quadrant + 1, r)


@inlined
def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    t = where(is_steep, run, rise) / where(is_steep, rise, run)
    t = where(rise.equals(run), where(rise.equals(0), x.like(0), 1), t)
    z = t * t
    angle = fma(t * z, polynomial(z, series.atan(x.info.nmant + 2)), t)
    # The angle is measured from the nearest axis, `turns` quarter turns from the first.
    is_left = x.bits < 0
    turns = where(is_steep, 1, where(is_left, x.like(2), 0))
    high, low = series.split(series.PI / 2, x.info.nmant + 1, 2)
    angle = fma(turns, high, fma(turns, low, where(is_steep ^ is_left, -angle, angle)))
    return angle.intrinsic("copysign", y)
