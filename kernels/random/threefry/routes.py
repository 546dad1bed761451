"""The routes of random bits, and of splitting and folding keys."""

import math
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from .definition import threefry, threefry_bits

Array = jax.Array
_THREEFRY = "threefry2x32"


def is_threefry(keys: Array) -> bool:
    """Whether the keys draw their numbers as the operators do, which is JAX's default."""
    return bool(jax.random.key_impl(keys) == _THREEFRY and jax.threefry_partitionable.value)


def _is_plain(keys: Array, shape: tuple[int, ...], options: dict[str, Any]) -> bool:
    """An option of a newer JAX, such as an order, may change which number goes where."""
    is_default = all(value is None for value in options.values())
    return is_default and is_threefry(keys) and math.prod(shape) < 2**32


def _words(keys: Array, shape: tuple[int, ...]) -> Array:
    data = jax.random.key_data(keys)
    words = threefry(data, jnp.zeros(keys.shape, jnp.uint32), math.prod(shape))
    return words.reshape(*keys.shape, *shape, 2)


@jd.route("random_bits", platform="cpu")
def _(
    keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **options: Any
) -> Any:
    if num_streams != 1 or not _is_plain(keys, shape, options):
        return NotImplemented
    if bit_width == 64:
        words = _words(keys, shape).astype(jnp.uint64)
        return words[..., 0] << 32 | words[..., 1]
    bits = threefry_bits(jax.random.key_data(keys), math.prod(shape))
    return bits.reshape((*keys.shape, *shape)).astype(f"uint{bit_width}")


@jd.route("random_split", platform="cpu")
def _(keys: Array, *, shape: tuple[int, ...], **options: Any) -> Any:
    if not _is_plain(keys, shape, options):
        return NotImplemented
    return jax.random.wrap_key_data(_words(keys, shape), impl=_THREEFRY)


@jd.route("random_fold_in", platform="cpu")
def _(keys: Array, data: Array, **options: Any) -> Any:
    if not _is_plain(keys, (), options):
        return NotImplemented
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    key = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    words = threefry(key, jnp.broadcast_to(data.astype(jnp.uint32), shape), 1)
    return jax.random.wrap_key_data(words[..., 0, :], impl=_THREEFRY)
