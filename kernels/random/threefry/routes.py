"""The routes of random bits, and of splitting and folding keys."""

import math
from typing import Any

import jax
from jax.random import key_data

import jdispatch as jd

from .keys import are_default, bits, fold_in, is_threefry, plain_keys, split

Array = jax.Array


def _is_plain(keys: Array, shape: tuple[int, ...], options: dict[str, Any]) -> bool:
    return are_default(options) and is_threefry(keys) and math.prod(shape) < 2**32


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
    return plain_keys(split(key_data(keys), shape))


@jd.route("random_fold_in", platform="cpu")
def _(keys: Array, number: Array, **options: Any) -> Any:
    if not _is_plain(keys, (), options):
        return NotImplemented
    return plain_keys(fold_in(key_data(keys), number))
