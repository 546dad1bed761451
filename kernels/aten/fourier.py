"""Complex numbers as pairs, and the Fourier transforms that `torch.fft` rests on."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, axes_of, one_of
from .dtypes import COMPLEX, FLOAT, require, require_same


@jd.op("aten::view_as_real(Tensor(a) self) -> Tensor(a)")
def view_as_real(x: Array) -> Array:
    require("`self`", x.dtype, COMPLEX)
    return jnp.stack([x.real, x.imag], -1)


@jd.op("aten::view_as_complex(Tensor(a) self) -> Tensor(a)")
def view_as_complex(x: Array) -> Array:
    require("`self`", x.dtype, FLOAT)
    if x.shape[-1:] != (2,):
        raise jd.ShapeError(f"the last dimension must have size 2, but `self` has shape {x.shape}")
    return lax.complex(x[..., 0], x[..., 1])


@jd.op("aten::polar(Tensor abs, Tensor angle) -> Tensor")
def polar(radius: Array, angle: Array) -> Array:
    require("`abs`", radius.dtype, FLOAT)
    require_same(abs=radius, angle=angle)
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))


def _norm(normalization: int, forward: bool) -> Any:
    """NumPy's name for dividing by 1, by the root of the length, or by the length."""
    names = ("backward", "ortho", "forward")
    return (names if forward else names[::-1])[one_of("normalization", normalization, range(3))]


def _transform(x: Array, axes: Ints, normalization: int, forward: bool) -> Array:
    transform = jnp.fft.fftn if forward else jnp.fft.ifftn
    for first in range(0, len(axes), 3):  # XLA transforms at most three axes at once.
        x = transform(x, axes=axes[first : first + 3], norm=_norm(normalization, forward))
    return x


@jd.op("aten::_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor")
def complex_to_complex(x: Array, dims: Ints, normalization: int, forward: bool) -> Array:
    require("`self`", x.dtype, COMPLEX)
    return _transform(x, axes_of(dims, x.ndim), normalization, forward)


@jd.op("aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor")
def real_to_complex(x: Array, dims: Ints, normalization: int, onesided: bool) -> Array:
    require("`self`", x.dtype, FLOAT)
    *others, last = axes_of(dims, x.ndim)
    x = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=last, norm=_norm(normalization, True))
    return _transform(x, others, normalization, True)


@jd.op("aten::_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor")
def complex_to_real(x: Array, dims: Ints, normalization: int, length: int) -> Array:
    require("`self`", x.dtype, COMPLEX)
    *others, last = axes_of(dims, x.ndim)
    x = _transform(x, others, normalization, False)
    return jnp.fft.irfft(x, length, last, norm=_norm(normalization, False))
