"""Functions that work across the lanes of a vector."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jdispatch.simd.intrinsics import intrinsic
from jdispatch.simd.vectors import Vector, alike, width_of


def halvings(size: int) -> Iterator[int]:
    while size := size // 2:
        yield size


@intrinsic
def any_lane(mask: Any) -> bool:
    """Whether `mask` holds in some lane."""
    return count_lanes(mask) > 0


@intrinsic
def all_lanes(mask: Any) -> bool:
    """Whether `mask` holds in every lane."""
    return count_lanes(mask) == len(mask)


@intrinsic
def count_lanes(mask: Any) -> int:
    """In how many lanes `mask` holds."""
    return int(alike("count_lanes", "b", mask)[0].sum())


@intrinsic
def mask_bits(mask: Any) -> int:
    """A mask of up to 64 lanes as a signed 64-bit integer, with lane 0 in the lowest bit."""
    packed = np.packbits(alike("mask_bits", "b", mask)[0], bitorder="little")
    return int.from_bytes(packed.tobytes().ljust(8, b"\0"), "little", signed=True)


@intrinsic
def sum_lanes(vector: Any) -> Any:
    """The sum of the lanes in their own dtype, added in pairs."""
    [values] = alike("sum_lanes", "iuf", vector)
    with np.errstate(all="ignore"):
        for half in halvings(len(values)):
            values = values[:half] + values[half:]
    return values[0]


@intrinsic
def max_lane(vector: Any) -> Any:
    """The greatest lane, or NaN if there is one."""
    return alike("max_lane", "iuf", vector)[0].max()


@intrinsic
def min_lane(vector: Any) -> Any:
    """The least lane, or NaN if there is one."""
    return alike("min_lane", "iuf", vector)[0].min()


@intrinsic
def running_sum(vector: Any) -> Any:
    """Each lane plus all those before it."""
    vector = Vector(vector)
    for by in halvings(len(vector)):
        vector += shift_lanes(vector, by, 0)
    return vector


@intrinsic
def reverse_lanes(vector: Any) -> Any:
    """The lanes from last to first."""
    return Vector(np.asarray(vector)[::-1])


@intrinsic
def shift_lanes(vector: Any, by: int, fill: Any) -> Any:
    """Moves every lane up by a constant, or down if that is negative.

    `fill` is a number, or the neighbouring vector, whose nearest lanes then come in.
    """
    values, neighbour = alike("shift_lanes", "biuf", vector, fill)
    width = len(values)
    if abs(by) > width:
        raise TypeError(f"`shift_lanes` can't move {width} lanes by {by}")
    return Vector(np.concatenate([neighbour, values, neighbour])[width - by :][:width])


@intrinsic
def shuffle(a: Any, b: Any, picks: tuple[int, ...]) -> Any:
    """A lane for each of `picks`, which number the lanes of `a` and then those of `b`.

    With a constant tuple it takes an instruction or two.
    """
    width_of(a, len(picks))
    return Vector(np.concatenate(alike("shuffle", "biuf", a, b)).take(picks, mode="wrap"))
