"""The gamma, error and Bessel functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

import jdispatch as jd

from .arithmetic import compute, define_binary
from .dtypes import inexact
from .unary import Unary, define_unary, in_floats


def _polygamma(n: int, x: Array) -> Array:
    if n == 0:
        return jnp.where(x == 0, -1 / x, lax.digamma(x))  # At 0 JAX gives NaN.
    # XLA's series is wrong for negative numbers, so those are reflected. That takes the `n`th
    # derivative of the cotangent, which is a polynomial in it.
    derivative = np.polynomial.Polynomial([0, 1])
    for _ in range(n):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    cotangent = 1 / jnp.tan(math.pi * (x - jnp.round(x)))
    term = functools.reduce(lambda rest, c: rest * cotangent + c, derivative.coef[::-1].tolist())
    series = lax.polygamma(jnp.full_like(x, n), jnp.where(x <= 0, 1 - x, x))
    return jnp.where(x <= 0, (-1) ** n * series - math.pi * term, series)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _psi(n: int, x: Array) -> Array:
    return _polygamma(n, x)


_psi.defjvp(lambda n, xs, dxs: (_psi(n, *xs), dxs[0] * _psi(n + 1, *xs)))


@jax.custom_jvp
def _erfcx(x: Array) -> Array:
    """`exp(x * x) * erfc(x)`; from 5 on as a continued fraction, since the factors overflow."""
    near, far = jnp.minimum(x, 5), jnp.maximum(x, 5)
    fraction = functools.reduce(lambda rest, k: far + k / 2 / rest, range(24, 0, -1), far)
    return jnp.where(
        x > 5, 1 / math.sqrt(math.pi) / fraction, jnp.exp(near * near) * lax.erfc(near)
    )


_erfcx.defjvps(lambda dx, y, x: dx * 2 * (x * y - 1 / math.sqrt(math.pi)))

_UNARY: dict[str, Unary] = {
    "digamma": functools.partial(_psi, 0),
    "erfinv": lax.erf_inv,
    "i0": jnp.i0,
    "lgamma": lax.lgamma,
    "special_erfcx": _erfcx,
    "special_i0e": lax.bessel_i0e,
    "special_i1": special.i1,
    "special_i1e": lax.bessel_i1e,
    "special_log_ndtr": special.log_ndtr,
    "special_ndtri": special.ndtri,
}
for _name, _fn in _UNARY.items():
    define_unary(_name, in_floats(_fn))


@jd.op("aten::polygamma(int n, Tensor self) -> Tensor")
def polygamma(n: int, x: Array) -> Array:
    if n < 0:
        raise jd.ArgumentError(f"`n` must not be negative, but is {n}")
    return in_floats(functools.partial(_psi, n))(x)


def _on_floats(fn: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def kernel(dtype: np.dtype, *operands: Any) -> Array:
        return compute(lambda *xs: fn(*jnp.broadcast_arrays(*xs)), inexact(dtype), *operands)

    return kernel


define_binary(_on_floats(lax.igamma), "igamma")
define_binary(_on_floats(lax.igammac), "igammac")
