"""Checks and layouts that several of Paddle's operators share."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

import jdispatch as jd

from ..windows import sides_of

aten = jd.ops.aten

# Tables with an entry for each row or column are built while tracing, so their size is limited.
MAX_SIDE = 1 << 20

Ints = Sequence[int]
Pads = tuple[tuple[int, int], ...]


def composite(schema: str) -> Callable[[Callable[..., Any]], Any]:
    return jd.op(f"phi::{schema}", composite=True)


def one_of(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise jd.ArgumentError(f"`{name}` is {value!r}, but must be one of {', '.join(allowed)}")
    return value


def positive_pair(name: str, values: Ints) -> tuple[int, int]:
    if len(values) != 2 or not all(1 <= value <= MAX_SIDE for value in values):
        raise jd.ArgumentError(
            f"`{name}` is {list(values)}, but must be two positive integers, up to {MAX_SIDE}"
        )
    return values[0], values[1]


def axis_index(name: str, axis: int, rank: int) -> int:
    """`axis` counted from the front. A scalar passes for a vector."""
    rank = max(rank, 1)
    if not -rank <= axis < rank:
        raise jd.ShapeError(f"`{name}` is {axis}, but there are only {rank} axes")
    return axis % rank


def is_channels_last(data_format: str) -> bool:
    return one_of("data_format", data_format, "NCHW", "NHWC", "AnyLayout") == "NHWC"


def channels_first(images: Array) -> Array:
    return images.transpose(0, 3, 1, 2)


def channels_last(images: Array, data_format: str = "NCHW") -> Array:
    """A batch of images in NHWC. XLA cancels the transposes where two meet."""
    if images.ndim != 4:
        raise jd.ShapeError(f"the input has shape {list(images.shape)}, but must have 4 axes")
    return images if is_channels_last(data_format) else images.transpose(0, 2, 3, 1)


def in_format(images: Array, data_format: str) -> Array:
    """Undoes `channels_last`."""
    return images if is_channels_last(data_format) else channels_first(images)


def pads(algorithm: str, paddings: Ints, sizes: Ints, window: Ints, strides: Ints) -> Pads:
    """The padding before and after the rows, then the columns."""
    if one_of("padding_algorithm", algorithm, "EXPLICIT", "SAME", "VALID") == "VALID":
        return (0, 0), (0, 0)
    if algorithm == "SAME":
        return tuple(lax.padtype_to_pads(sizes, window, strides, "SAME"))
    if len(paddings) not in (2, 4) or not all(0 <= side <= MAX_SIDE for side in paddings):
        raise jd.ArgumentError(
            f"`paddings` is {list(paddings)}, but must be 2 or 4 integers, from 0 to {MAX_SIDE}"
        )
    return sides_of("`paddings`", paddings, 2)


def pad(images: Array, amounts: Pads, value: float = 0) -> Array:
    """Pads the rows and columns of NHWC images; a negative amount crops."""
    rows, columns = amounts
    if not any(rows + columns):
        return images
    return aten.constant_pad_nd(images, [0, 0, *columns, *rows], value)
