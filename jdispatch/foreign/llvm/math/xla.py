"""The float32 logarithms, rounded at each step as XLA rounds its own on a CPU.

The samplers of `jax.random` take logarithms, so with any other formula their numbers would differ
in the last bit. XLA has had two formulas. Its results say which it has now, if either.
"""

import concurrent.futures
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdispatch.foreign.llvm import cpu
from jdispatch.foreign.llvm.math.values import Value, fma, horner, inlined, where

# From the Cephes library, lowest degree first.
_LOG = (
    (3.3333331174e-1, -2.4999993993e-1, 2.0000714765e-1),
    (-1.6668057665e-1, 1.4249322787e-1, -1.2420140846e-1),
    (1.1676998740e-1, -1.1514610310e-1, 7.0376836292e-2),
)
_LN2 = 0.693359375, -2.12194440e-4
_ABOVE = 20.039553, 57.112964, 60.949668, 29.911919, 6.5787325, 0.49854103, 4.527e-5
_BELOW = 60.118660, 216.42789, 309.09872, 221.76240, 83.047566, 15.062909, 1
_ROOT_OF_A_HALF = 0x3F3504F3


def _reduced(x: Value, least: int) -> tuple[Value, Value]:
    """`n` and `f` with `x == 2**n * (1 + f)`. The bits of `1 + f` are at `least` these."""
    exponent = (x.bits - least) >> x.info.nmant
    return exponent.cast("sitofp", x.lane), x.with_bits(x.bits - (exponent << x.info.nmant)) - 1


def _in_range(x: Value, result: Value) -> Value:
    result = where(x < x.info.tiny, where(x > -x.info.tiny, x.like(-math.inf), math.nan), result)
    return where(x < math.inf, result, x)


def _cephes_log(x: Value) -> Value:
    n, f = _reduced(x, _ROOT_OF_A_HALF)
    square = f * f
    small = horner(square * f, [n * _LN2[1], *(horner(f, three) for three in _LOG)])
    return _in_range(x, fma(n, _LN2[0], fma(square, -0.5, f) + small))


def _cephes_log1p(x: Value) -> Value:
    square = x * x
    near_zero = x + fma(square, -0.5, x * square * (horner(x, _ABOVE) / horner(x, _BELOW)))
    return where(abs(x) < math.sqrt(2) - 1, near_zero, _cephes_log(x + 1))


def _rational(n: Value, f: Value) -> Value:
    square = f * f
    above = fma(f, fma(square, 0.0010975961, -0.28452688), fma(square, -0.008682211, -0.37500003))
    below = fma(f, 1.0690534, fma(square, 0.35507092, 0.75))
    return fma(n, math.log(2), fma(square, above / below, f))


def _rational_log(x: Value) -> Value:
    return _in_range(x, _rational(*_reduced(x, _ROOT_OF_A_HALF + 1)))


def _rational_log1p(x: Value) -> Value:
    n, f = _reduced(x + 1, _ROOT_OF_A_HALF + 1)
    f = where(n.equals(-1), fma(x, 2, 1), where(n.equals(1), fma(x, 0.5, -0.5), f))
    return _in_range(x + 1, _rational(n, where(n.equals(0), x, f))).intrinsic("copysign", x)


_BY_CHECKSUM = {
    0x4DF119A2: (_cephes_log, _cephes_log1p),
    0x23AA096B: (_rational_log, _rational_log1p),
}


@functools.cache
def _checksum() -> int:
    """Of XLA's logarithms of some thousands of numbers."""

    def compute() -> Any:
        x = np.arange(-4095, 12289, dtype=np.float32) / np.float32(4099)
        x = jax.device_put(x, jax.local_devices(backend="cpu")[0])
        options = {"xla_backend_optimization_level": 3}
        both = jax.jit(lambda x: [jax.lax.log(x * x), jax.lax.log1p(x)], compiler_options=options)
        return np.array(both(x))

    # Another thread is outside of every trace, mesh and setting that this one may be in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return zlib.crc32(pool.submit(compute).result())


def formula() -> int | None:
    """A number for the formula that XLA uses here, or `None` if it can't be followed exactly."""
    has_fma = cpu.has("fma") or cpu.has("neon")
    return _checksum() if has_fma and _checksum() in _BY_CHECKSUM else None


def log(number: int) -> Callable[..., Any]:
    """`fn(builder, x)` by the `formula` with this number."""
    return inlined(_BY_CHECKSUM[number][0])


def log1p(number: int) -> Callable[..., Any]:
    return inlined(_BY_CHECKSUM[number][1])
