"""`jnp.nonzero` of a vector with a size, which `flatnonzero` and `where` call."""

from typing import Any

import jax
import jax.numpy as jnp

from ..shared.rows import sizes_like
from .definition import nonzero


@nonzero.register_pattern(
    example=[jax.ShapeDtypeStruct((7,), bool)],
    options=sizes_like,
    replacement=lambda x, size: nonzero(x, size)[0],
)
def _(x: Any, size: int) -> Any:
    return jnp.nonzero(x, size=size)[0]
