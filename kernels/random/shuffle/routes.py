"""The route of a sort by fresh random bits, which is how `jax.random.permutation` shuffles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jdispatch as jd

from .definition import shuffle


@jd.route(lax.sort_p, platform="cpu")
def _(*operands: Any, dimension: int, is_stable: bool, num_keys: int, site: Any, **_: Any) -> Any:
    source = site.operands[0].producer
    is_random = source and source.primitive == "random_bits" and operands[0].dtype == "uint32"
    if not (is_random and is_stable and num_keys == 1 and len(operands) == 2):
        return NotImplemented
    bits, x = (jnp.moveaxis(operand, dimension, -1) for operand in operands)
    if site.results[0].is_used or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return NotImplemented
    if x.dtype.itemsize == 4:
        x = shuffle(bits, x.view("int32")).view(x.dtype)
    else:
        order = shuffle(bits, lax.broadcasted_iota("int32", x.shape, x.ndim - 1))
        x = jnp.take_along_axis(x, order, -1, mode="promise_in_bounds")
    return {site.results[1]: jnp.moveaxis(x, -1, dimension)}
