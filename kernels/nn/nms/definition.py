"""`nn::nms`, greedy non-maximum suppression."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd

from ..shared.rows import FLOATS, widened

Array = jax.Array
_FLOPS_A_PAIR = 13


@jd.numba_helper
def round_down(threshold: float, scalar_type: Any) -> Any:
    """The largest number of a dtype that is not above `threshold`: `>` treats the two alike."""
    nearest = scalar_type(threshold)
    return np.nextafter(nearest, scalar_type(0)) if np.float64(nearest) > threshold else nearest


def _one_image(boxes: Array, scores: Array, iou_threshold: float, size: int) -> Array:
    order = jnp.argsort(scores, descending=True).astype(np.int32)
    left, top, right, bottom = boxes[order].T
    areas = (right - left) * (bottom - top)
    limit = round_down(iou_threshold, boxes.dtype.type)

    def keep_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, kept, alive = state
        best = jnp.argmax(alive)

        def overlap(low: Array, high: Array) -> Array:
            return jnp.maximum(jnp.minimum(high, high[best]) - jnp.maximum(low, low[best]), 0)

        # The second maximum keeps the product from being fused, unrounded, into the union.
        shared = jnp.maximum(overlap(left, right) * overlap(top, bottom), 0)
        alive &= ~(shared / (areas + areas[best] - shared) > limit)
        return count + 1, kept.at[count].set(order[best]), alive.at[best].set(False)

    start = jnp.int32(0), jnp.full_like(order, -1, shape=size), jnp.ones_like(order, bool)
    return lax.while_loop(lambda state: (state[0] < size) & state[2].any(), keep_next, start)[1]


@jd.op(
    "nn::nms(Float<*b n 4> boxes, Float<*b n> scores, float iou_threshold, int? size=None)"
    " -> Int32<*b _>",
    traits=[jd.traits.Batched],
)
def nms(boxes: Array, scores: Array, iou_threshold: float, size: int | None) -> Array:
    """The indices of the boxes that survive greedy suppression, as `torchvision.ops.nms`.

    `boxes` is (..., n, 4), each box (x1, y1, x2, y2). From the highest score down, a box is kept
    unless its intersection over union with a kept one is above `iou_threshold`, from 0 to 1. The
    result has the first `size` survivors (by default `n`) in that order, and then -1.

    Equal scores go in the order of their indices, and NaN counts as the highest. A box that is
    empty, inside out or has a NaN overlaps nothing. Half precision is compared in float32.
    """
    result = _result(boxes, scores, iou_threshold, size)
    if scores.size == 0 or result.size == 0:
        return jnp.full_like(scores, -1, np.int32, shape=result.shape)
    select = functools.partial(_one_image, iou_threshold=iou_threshold, size=result.shape[-1])
    boxes, scores = lax.stop_gradient((widened(boxes), scores))
    return jnp.vectorize(select, signature="(n,4),(n)->(k)")(boxes, scores)


@nms.register_shape_rule
def _result(boxes: Any, scores: Any, iou_threshold: float, size: int | None) -> Any:
    if not 0 <= iou_threshold <= 1:
        raise jd.ArgumentError(f"nn::nms: `iou_threshold` must be from 0 to 1, not {iou_threshold}")
    if size is not None and size < 0:
        raise jd.ArgumentError(f"nn::nms: `size` must not be negative, but is {size}")
    size = scores.shape[-1] if size is None else size
    return jax.ShapeDtypeStruct((*scores.shape[:-1], size), np.int32)


def _most_flops(boxes: Any, scores: Any, iou_threshold: float, size: int | None) -> Any:
    return _FLOPS_A_PAIR * scores.size * _result(boxes, scores, iou_threshold, size).shape[-1]


def _fits(boxes: Any, scores: Any, iou_threshold: float, size: int | None) -> bool:
    return scores.dtype.name in FLOATS and scores.size > 0 and size != 0


# No size is left to XLA: its loop can't be fused with anything, and is slower from the first box.
nms.register_kernel("cpu", name="greedy", when=_fits)(
    jd.numba_kernel(
        f"{__package__}.cpu:greedy",
        per_row=True,
        dtypes=FLOATS,
        zeroed=False,
        boundscheck=False,
    )
)
nms.register_interface(jd.interfaces.Cost, _most_flops)
nms.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.FLOAT32)
