"""The route of `lax.top_k`, which `jnp.partition` and `argpartition` come to."""

from typing import Any

import jax

import jdispatch as jd

from ..shared.rows import is_plain
from .definition import top_k_along


@jd.route(jax.lax.top_k_p, platform="cpu")
def _(x: jax.Array, *, k: int, axis: int, is_stable: bool = True, **_: Any) -> Any:
    return tuple(top_k_along(x, k, axis=axis)) if is_stable and is_plain(x) else NotImplemented
