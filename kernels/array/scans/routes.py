"""The routes of JAX's cumulative primitives."""

import functools
from typing import Any

import jax

import jdispatch as jd

from ..shared.rows import NUMBERS
from .definition import cumlogsumexp, cummax, cummin, cumprod, cumsum


def _route(operator: Any, x: jax.Array, *, axis: int, reverse: bool, **_: Any) -> Any:
    if x.dtype not in NUMBERS:
        return NotImplemented
    return operator(x, axis, reverse=reverse)


for _operator in (cumsum, cumprod, cummax, cummin, cumlogsumexp):
    _name = _operator.name.removeprefix("array::")
    jd.route(_name, platform="cpu")(functools.partial(_route, _operator))
