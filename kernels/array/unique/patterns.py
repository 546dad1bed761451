"""`jnp.unique` with a size."""

from typing import Any

import jax
import jax.numpy as jnp

from ..shared.rows import sizes_like
from .definition import unique


def _plain(x: Any, size: int) -> Any:
    return jnp.unique(x, size=size)


def _filled(x: Any, fill_value: Any, size: int) -> Any:
    return jnp.unique(x, size=size, fill_value=fill_value)


# Floats take more steps than integers, because of NaN.
for _dtype in (jnp.float32, jnp.int32):
    _x, _fill = jax.ShapeDtypeStruct((7,), _dtype), jax.ShapeDtypeStruct((), _dtype)
    unique.register_pattern(_plain, example=[_x], options=sizes_like)
    unique.register_pattern(_filled, example=[_x, _fill], options=sizes_like)
