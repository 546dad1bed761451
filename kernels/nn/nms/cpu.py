"""The Numba kernel of `nn::nms`: each candidate meets only the boxes kept so far."""

from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import any_lane, lanes, load, where

from ...array.shared.cpu_keys import ZERO, read_keys, room_for_keys
from ...array.shared.cpu_sort import LOW_HALF, room_for_pairs, stable_order
from .definition import round_down

LEFT, TOP, RIGHT, BOTTOM, AREA = range(5)


@jd.numba_helper(inline=True)
def _overlap(kept_low: Any, kept_high: Any, low: float, high: float) -> Any:
    length = where(kept_high < high, kept_high, high) - where(kept_low > low, kept_low, low)
    return where(length > 0, length, 0)


@jd.numba_helper
def _best_first(scores: np.ndarray) -> np.ndarray:
    """The order of `jnp.argsort(scores, descending=True)`."""
    count = len(scores)
    keys, pairs = room_for_keys(count, scores), room_for_pairs(count)
    order = np.empty(count, np.int32)
    for i in range(count):
        order[i] = i
    read_keys(scores, ZERO, count, keys)
    stable_order(keys, order, count, ~ZERO, pairs)
    for i in range(count):
        order[i] = pairs[i] & LOW_HALF
    return order


def greedy(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, size: int | None, out: np.ndarray
) -> None:
    limit = round_down(iou_threshold, boxes.dtype.type)
    # Unused places are empty boxes, which overlap nothing.
    room = min(len(out), len(boxes)) + lanes(boxes)
    kept, n_kept = np.zeros((5, room), boxes.dtype), 0
    out[:] = -1
    for box in _best_first(scores):
        if n_kept == len(out):
            break
        left, top, right, bottom = boxes[box, 0], boxes[box, 1], boxes[box, 2], boxes[box, 3]
        area = (right - left) * (bottom - top)
        for at in range(0, n_kept, lanes(boxes)):
            across = _overlap(
                load(kept, LEFT * room + at), load(kept, RIGHT * room + at), left, right
            )
            down = _overlap(
                load(kept, TOP * room + at), load(kept, BOTTOM * room + at), top, bottom
            )
            shared = across * down
            if any_lane(shared / (load(kept, AREA * room + at) + area - shared) > limit):
                break
        else:
            for field, value in enumerate((left, top, right, bottom, area)):
                kept[field, n_kept] = value
            out[n_kept] = box
            n_kept += 1
