"""Padding. Amounts come in pairs, from the last dimension backwards; a negative one crops."""

from collections.abc import Callable

import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, require_rank
from .dtypes import cast


def _amounts(x: Array, pad: Ints) -> list[tuple[int, int]]:
    """What goes before and after each dimension."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise jd.ShapeError(f"the padding {list(pad)} is not a pair a dimension for {x.shape}")
    pairs = [*zip(pad[::2], pad[1::2]), *[(0, 0)] * (x.ndim - len(pad) // 2)][::-1]
    if any(n + before + after < 0 for n, (before, after) in zip(x.shape, pairs)):
        raise jd.ShapeError(f"the padding {list(pad)} crops more than {x.shape} holds")
    return pairs


@jd.op("aten::constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor")
def constant_pad_nd(x: Array, pad: Ints, value: Array) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _amounts(x, pad)])


def _reflected(positions: np.ndarray, length: int) -> np.ndarray:
    if np.any((positions <= -length) | (positions >= 2 * length - 1)):
        raise jd.ShapeError(f"a reflection must be narrower than its dimension, which is {length}")
    return length - 1 - np.abs(length - 1 - np.abs(positions))


def _replicated(positions: np.ndarray, length: int) -> np.ndarray:
    if length == 0:
        raise jd.ShapeError("an empty dimension has no edge to replicate")
    return np.clip(positions, 0, length - 1)


def _define_padding(name: str, rank: int, source: Callable[[np.ndarray, int], np.ndarray]) -> None:
    @jd.op(f"aten::{name}_pad{rank}d(Tensor self, SymInt[{2 * rank}] padding) -> Tensor")
    def kernel(x: Array, padding: Ints) -> Array:
        require_rank("self", x, rank + 1, rank + 2)
        if len(padding) != 2 * rank:
            raise jd.ArgumentError(f"`padding` must be {2 * rank} numbers, not {list(padding)}")
        for axis, (before, after) in enumerate(_amounts(x, padding)):
            if before or after:
                positions = np.arange(-before, x.shape[axis] + after)
                x = x.take(source(positions, x.shape[axis]), axis, mode="clip")
        return x


for _rank in (1, 2, 3):
    _define_padding("reflection", _rank, _reflected)
    _define_padding("replication", _rank, _replicated)
