"""`jax.random.poisson`, which is a primitive in newer versions of JAX and loops in older ones."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..rejection import is_plain
from ..threefry.keys import THREEFRY, are_default
from .definition import poisson

Array = jax.Array


def _draws(key: Array, rate: Array, site: Any) -> Any:
    if rate.dtype != "float32" or not is_plain(key, site):
        return NotImplemented
    rows = poisson(jax.random.key_data(key), rate.reshape(*key.shape, -1))
    return rows.reshape(rate.shape).astype(site.results[0].dtype)


@jd.route("random_poisson", platform="cpu")
def _(keys: Array, rate: Array, *, dtype: Any, site: Any, **options: Any) -> Any:
    if dtype not in ("int32", "int64") or not are_default(options):
        return NotImplemented
    return _draws(keys, jnp.broadcast_to(rate, site.results[0].shape), site)


def _register(sampler: Any, keys: tuple[int, ...], rates: tuple[int, ...]) -> None:
    def replacement(key: Array, rate: Array, shape: tuple[int, ...], match: Any) -> Any:
        return _draws(key, jnp.broadcast_to(rate, shape), match.result.producer)

    poisson.register_pattern(
        example=[
            jax.ShapeDtypeStruct(keys, jax.random.key_dtype(THREEFRY)),
            jax.ShapeDtypeStruct(rates, jnp.float32),
        ],
        options=lambda *_, result=None: [{"shape": (*keys, 7) if result is None else result.shape}],
        replacement=replacement,
    )(sampler)


_register(lambda key, rate, shape: jax.random.poisson(key, rate, shape), (), (7,))
_register(lambda key, rate, shape: jax.random.poisson(key, rate, shape), (), ())
# `vmap` changes what is in the loops.
_register(lambda key, rate, shape: jax.vmap(jax.random.poisson)(key, rate), (5,), (5, 7))
