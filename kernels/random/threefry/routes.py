"""The routes of random bits, and of splitting and folding keys."""

import math
from typing import Any

import jax
from jax.random import key_data, wrap_key_data

import jdispatch as jd

from .keys import THREEFRY, bits, fold_in, is_threefry, split

Array = jax.Array


def _is_plain(keys: Array, shape: tuple[int, ...], options: dict[str, Any]) -> bool:
    """An option of a newer JAX, such as an order, may change which number goes where."""
    is_default = all(value is None for value in options.values())
    return is_default and is_threefry(keys) and math.prod(shape) < 2**32


@jd.route("random_bits", platform="cpu")
def _(
    keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **options: Any
) -> Any:
    if num_streams != 1 or not _is_plain(keys, shape, options):
        return NotImplemented
    return bits(key_data(keys), bit_width, shape)


@jd.route("random_split", platform="cpu")
def _(keys: Array, *, shape: tuple[int, ...], **options: Any) -> Any:
    if not _is_plain(keys, shape, options):
        return NotImplemented
    return wrap_key_data(split(key_data(keys), shape), impl=THREEFRY)


@jd.route("random_fold_in", platform="cpu")
def _(keys: Array, number: Array, **options: Any) -> Any:
    if not _is_plain(keys, (), options):
        return NotImplemented
    return wrap_key_data(fold_in(key_data(keys), number), impl=THREEFRY)
