"""The route of `lax.sort`, which `jnp.argsort`, `lexsort` and `random.permutation` come to."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..shared.rows import is_plain, take
from .definition import lexsort, sort_rows


@jd.route(jax.lax.sort_p, platform="cpu")
def _(
    *operands: jax.Array, dimension: int, is_stable: bool, num_keys: int, site: Any, **_: Any
) -> Any:
    # Where an unstable sort leaves the other operands of tied keys is XLA's own affair.
    if not is_stable and num_keys < len(operands):
        return NotImplemented
    if not all(map(is_plain, operands)) or any(map(jnp.iscomplexobj, operands[:num_keys])):
        return NotImplemented
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    if len(rows) == 1:
        return [jnp.moveaxis(sort_rows(rows[0]), -1, dimension)]
    order = lexsort(rows[:num_keys][::-1])
    results = [
        order.astype(x.dtype) if value.is_iota(dimension) else take(x, order)
        for x, value in zip(rows, site.operands)
    ]
    return [jnp.moveaxis(x, -1, dimension) for x in results]
