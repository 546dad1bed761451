"""Keys that give the numbers of JAX's default ones, by calling the operators."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from .definition import threefry, threefry_bits

Array = jax.Array
THREEFRY = "threefry2x32"


def is_threefry(keys: Any) -> bool:
    """Whether the keys draw their numbers as the operators do, which is JAX's default."""
    return bool(keys.dtype == jax.random.key_dtype(THREEFRY) and jax.threefry_partitionable.value)


def are_default(options: dict[str, Any]) -> bool:
    """An option of a newer JAX, such as an order, may change which number goes where."""
    return all(value is None for value in options.values())


def plain_keys(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl=THREEFRY)


def for_each_key(sampler: Callable[[Array, Array], Array], data: Array, rows: Array) -> Array:
    """`sampler(key, row)` over the batch axes."""
    for _ in data.shape[:-1]:
        sampler = jax.vmap(sampler)
    return sampler(plain_keys(data), rows)


def split(data: Array, shape: tuple[int, ...]) -> Array:
    words = threefry(data, jnp.zeros_like(data[..., 0]), math.prod(shape))
    return words.reshape(*data.shape[:-1], *shape, 2)


def fold_in(data: Array, number: Any) -> Array:
    shape = jnp.broadcast_shapes(data.shape[:-1], number.shape)
    start = jnp.broadcast_to(number.astype(jnp.uint32), shape)
    return threefry(jnp.broadcast_to(data, (*shape, 2)), start, 1)[..., 0, :]


def bits(data: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width == 64:
        words = split(data, shape).astype(jnp.uint64)
        return words[..., 0] << 32 | words[..., 1]
    flat = threefry_bits(data, math.prod(shape))
    return flat.reshape((*data.shape[:-1], *shape)).astype(f"uint{bit_width}")


_IMPL = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl=THREEFRY)),
    split=split,
    random_bits=bits,
    fold_in=fold_in,
    name="jdispatch_threefry",
    tag="jdfry",
)


def fast_keys(data: Array) -> Array:
    """Keys for samplers whose code the rewriting pass does not get to see."""
    return jax.random.wrap_key_data(data, impl=_IMPL)
