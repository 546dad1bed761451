"""`jnp.searchsorted`, which `interp`, `digitize`, `histogram` and `random.choice` call."""

from typing import Any

import jax
import jax.numpy as jnp

from .definition import searchsorted


@searchsorted.register_pattern(
    example=[jax.ShapeDtypeStruct((n,), jnp.float32) for n in (7, 5)],
    options=lambda *_: [{"side": "left"}, {"side": "right"}],
)
def _(sorted: Any, values: Any, side: str) -> Any:
    return jnp.searchsorted(sorted, values, side)
