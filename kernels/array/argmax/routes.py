"""The routes of `lax.argmax` and `argmin`."""

import functools
from typing import Any

import jax

import jdispatch as jd

from ..shared.rows import is_plain
from .definition import argmax, argmin


def _route(operator: Any, x: jax.Array, *, axes: tuple[int], index_dtype: Any, **_: Any) -> Any:
    [axis] = axes
    fits = x.shape[axis] <= min(jax.numpy.iinfo(index_dtype).max, 2**31 - 1)
    return operator(x, axis).astype(index_dtype) if fits and is_plain(x) else NotImplemented


for _primitive, _operator in ((jax.lax.argmax_p, argmax), (jax.lax.argmin_p, argmin)):
    jd.route(_primitive, platform="cpu")(functools.partial(_route, _operator))
