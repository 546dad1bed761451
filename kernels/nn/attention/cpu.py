"""Numba kernels of `nn::attention`, which work on one strip of queries at a time.

A strip's logits are stored as `[key, query]`, so each query has a lane to itself: softmax never
looks across lanes, and keys and values need no transposing. Only one strip is ever held, and the
backward pass works it out again, so memory is linear in the length and nothing is saved.

Keys that a whole strip can't see are skipped, but only where that changes nothing: in the
catch-all, their weight of 0 still turns an infinity into NaN.
"""

from typing import Any, NamedTuple

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    aligned_empty,
    any_lane,
    exp_nonpositive,
    first_lanes,
    fma,
    lane_numbers,
    load,
    load_first,
    never_inline,
    prefetch,
    share,
    splat,
    store,
    store_first,
    transpose,
    where,
)

from ..shared.products import ZERO, Shape, multiply
from ..shared.tile import PANEL
from .cpu_layout import (
    ROWS_AHEAD,
    Matrix,
    Problem,
    Strip,
    describe,
    find_plane,
    key_rows,
    query_rows,
)
from .traced import MASKED_LOGIT

STRIP = 2 * LANES
# As `ZERO`, it is no literal to Numba, which would compile a helper again for each one.
PITCH: Any = np.int64(STRIP)
# So many terms are summed in registers. Their operands stay in the first-level cache.
DEPTH = 128


@jd.numba_helper
def _scratch(rows: int, columns: int) -> np.ndarray:
    return aligned_empty(rows * columns, np.float32)


@jd.numba_helper(inline=True, borrows=True)
def _multiply(
    out: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], flip: bool, add: bool
) -> None:
    """Sets `out` to `a @ b`, or to `a.T @ b` if `flip`, or adds that to it.

    `shape` gives the rows, the columns and the length of the sums. The columns are rounded up to
    whole vectors.
    """
    down, along = (1, a[2]) if flip else (a[2], 1)
    size = Shape(shape[0], -(-shape[1] // LANES) * LANES, 1, shape[2], DEPTH, (down, out[2]))
    multiply(
        out[:2],
        (a[0], a[1], along),
        (b[0], b[1], b[2], PANEL),
        None,
        None,
        size,
        np.bool_(add),
        None,
        None,
    )


@jd.numba_helper(borrows=True)
def _copy(out: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> bool:
    """Copies a matrix times `factor`, and tells whether that is all finite."""
    never_inline()
    flaws = splat(out[0], 0)
    for row in range(rows):
        for j in range(0, columns, LANES):
            prefetch(out[0], out[1] + (row + ROWS_AHEAD) * out[2] + j)
            prefetch(source[0], source[1] + (row + ROWS_AHEAD) * source[2] + j)
            x = load_first(source[0], source[1] + row * source[2] + j, columns - j, 0) * factor
            store_first(out[0], out[1] + row * out[2] + j, columns - j, x)
            flaws = fma(x, 0, flaws)
    return not any_lane(flaws != 0)


@jd.numba_helper(inline=True, borrows=True)
def _rescale(columns: np.ndarray, rows: int, factors: Any) -> None:
    for at in range(0, rows * STRIP, STRIP):
        store(columns, at, load(columns, at, STRIP) * factors)


@jd.numba_helper
def _spread(out: np.ndarray, array: np.ndarray, plane: int, p: Problem, strip: Strip) -> None:
    """Fills `out[key, query]` from a bias or a mask. Either of its last axes may be broadcast."""
    rows, columns = array.shape[-2:]
    source = array.ravel()
    if rows == 1:
        for at in range(0, columns * STRIP, LANES):
            store(out, at, splat(out, source[plane * columns + at // STRIP]))
    else:
        start = (plane * rows + strip.first) * columns
        transpose((out, ZERO, PITCH), (source, start, columns), strip.size, columns)
    for position in range(columns * STRIP, p.s * STRIP, LANES):
        store(out, position, load(out, position % STRIP))


@jd.numba_helper(borrows=True)
def _reach(matrix: np.ndarray, keys: int, strip: Strip) -> int:
    """How many of `keys` are left without the last ones, whose entries in `matrix` are all 0."""
    for key in range(keys - 1, 0, -1):
        for lane in range(0, strip.size, LANES):
            if any_lane(load_first(matrix, key * STRIP + lane, strip.size - lane, 0) != 0):
                return key + 1
    return min(keys, 1)


@jd.numba_helper(inline=True)
def _horizon(like: np.ndarray, p: Problem, strip: Strip, lane: int) -> Any:
    """The last key that causality lets each query see."""
    return lane_numbers(like) + (strip.first + lane if p.is_causal else np.inf)


@jd.numba_helper(inline=True, borrows=True)
def _unhidden(visible: np.ndarray, keys: int, p: Problem, query: int) -> int:
    """So many of the first keys are seen by `query` and all after it, for sure."""
    return 0 if len(visible) else min(keys, query + 1) if p.is_causal else keys


class Softmax(NamedTuple):
    """A strip's arrays of `[key, query]`. An absent bias or mask is empty."""

    weights: np.ndarray
    biases: np.ndarray
    visible: np.ndarray
    inverses: np.ndarray
    """What makes each query's weights add up to 1."""


@jd.numba_helper
def _softmax_arrays(p: Problem, has_bias: bool, has_mask: bool) -> Softmax:
    return Softmax(
        _scratch(p.s, PITCH), _scratch(p.s * has_bias, PITCH), _scratch(p.s * has_mask, PITCH),
        aligned_empty(PITCH, np.float32),
    )  # fmt: skip


@jd.numba_helper(borrows=True)
def _softmax(softmax: Softmax, keys: int, p: Problem, strip: Strip) -> bool:
    """Turns products into weights. Tells whether any further, hidden key would get weight 0."""
    never_inline()
    (weights, biases, visible, inverses), is_settled = softmax, True
    for lane in range(0, strip.size, LANES):
        peak, horizon = splat(weights, -np.inf), _horizon(weights, p, strip, lane)
        plain = 0 if len(biases) else _unhidden(visible, keys, p, strip.first + lane)
        for at in range(lane, plain * STRIP, STRIP):
            logit = load(weights, at)
            peak = where(logit > peak, logit, peak)
        for key in range(plain, keys):
            at = key * STRIP + lane
            logit = load(weights, at)
            if len(biases):
                logit += load(biases, at)
            if len(visible):
                logit = where(load(visible, at) != 0, logit, MASKED_LOGIT)
            logit = where(horizon >= key, logit, MASKED_LOGIT)
            peak = where(logit > peak, logit, peak)
            store(weights, at, logit)
        total = splat(weights, 0)
        for start in range(0, keys, DEPTH):  # Sums of sums stay accurate on long rows.
            part = splat(weights, 0)
            for at in range(start * STRIP + lane, min(start + DEPTH, keys) * STRIP, STRIP):
                weight = exp_nonpositive(load(weights, at) - peak)
                store(weights, at, weight)
                part += weight
            total += part
        store(inverses, lane, 1 / total)
        sees_nothing_or_nan = where(peak > MASKED_LOGIT, total * 0, 1) != 0
        is_settled &= not any_lane(sees_nothing_or_nan & first_lanes(weights, strip.size - lane))
    return is_settled


@jd.numba_helper(borrows=True)
def _weigh(
    softmax: Softmax, keys: np.ndarray, queries: np.ndarray, p: Problem, strip: Strip,
    may_skip: bool,
) -> int:  # fmt: skip
    """Fills in the weights, given the scaled `queries`, and returns how many keys count."""
    never_inline()
    seen, weights = p.s, softmax.weights
    if may_skip and p.is_causal:
        seen = min(seen, strip.first + strip.size)
    if may_skip and len(softmax.visible):
        seen = _reach(softmax.visible, seen, strip)
    while True:
        shape = seen, strip.size, p.h
        _multiply(
            (weights, ZERO, PITCH),
            (keys, ZERO, p.width),
            (queries, ZERO, PITCH),
            shape,
            False,
            False,
        )
        if _softmax(softmax, seen, p, strip) and may_skip:
            return _reach(weights, seen, strip)
        if seen == p.s:
            return seen
        seen = p.s


@jd.numba_helper(borrows=True)
def _mix(
    out: Matrix, mixed: np.ndarray, weights: np.ndarray, rows: np.ndarray, factors: Any, seen: int,
    p: Problem, strip: Strip,
) -> None:  # fmt: skip
    """Sets `out` to each query's weighted sum of `rows` times its factor, by way of `mixed`."""
    shape = p.h, strip.size, seen
    _multiply(
        (mixed, ZERO, PITCH), (rows, ZERO, p.width), (weights, ZERO, PITCH), shape, True, False
    )
    _rescale(mixed, p.h, factors)
    transpose(out, (mixed, ZERO, PITCH), p.h, strip.size)


def forward(
    task: int,
    n_tasks: int,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray | None,
    mask: np.ndarray | None,
    scale: float | None,
    is_causal: bool,
    out: np.ndarray,
) -> None:
    p = describe(query, key, scale, is_causal)
    keys, values, queries = _scratch(p.s, p.width), _scratch(p.s, p.width), _scratch(p.h, PITCH)
    softmax = _softmax_arrays(p, bias is not None, mask is not None)
    # Causality hides half of a strip's last keys, which counts in short sequences.
    size = min(PANEL, STRIP) if p.is_causal and p.t <= 512 else STRIP
    strips = -(-p.t // size)
    held, is_finite = -1, False
    # Later queries see more keys. If they go first, the threads finish together.
    start, stop = share(n_tasks - 1 - task, n_tasks, query.size // (p.t * p.h) * strips)
    for number in range(start, stop):
        head, first = number // strips, number % strips * size
        strip = Strip(head // p.n, head % p.n, first, min(size, p.t - first))
        if held != head // (p.n // p.k):
            held = head // (p.n // p.k)
            _copy((keys, ZERO, p.width), key_rows(key, p, strip), p.s, p.h, 1.0)
            is_finite = _copy((values, ZERO, p.width), key_rows(value, p, strip), p.s, p.h, 1.0)
        transpose((queries, ZERO, PITCH), query_rows(query, p, strip), strip.size, p.h)
        _rescale(queries, p.h, splat(queries, p.scale, STRIP))
        if bias is not None:
            _spread(softmax.biases, bias, find_plane(bias, query.shape, strip), p, strip)
        if mask is not None:
            _spread(softmax.visible, mask, find_plane(mask, query.shape, strip), p, strip)
        seen = _weigh(softmax, keys, queries, p, strip, is_finite)
        inverses = load(softmax.inverses, 0, STRIP)
        _mix(query_rows(out, p, strip), queries, softmax.weights, values, inverses, seen, p, strip)


@jd.numba_helper(borrows=True)
def _softmax_backward(
    slopes: np.ndarray, softmax: Softmax, keys: int, p: Problem, strip: Strip
) -> None:
    """Turns the weights' gradient into the logits', and makes the weights add up to 1."""
    weights, _, visible, inverses = softmax
    for lane in range(0, strip.size, LANES):
        mean, horizon = splat(weights, 0), _horizon(weights, p, strip, lane)
        for start in range(0, keys, DEPTH):
            part = splat(weights, 0)
            for at in range(start * STRIP + lane, min(start + DEPTH, keys) * STRIP, STRIP):
                part = fma(load(weights, at), load(slopes, at), part)
            mean += part
        inverse, plain = load(inverses, lane), _unhidden(visible, keys, p, strip.first + lane)
        mean *= inverse
        for key in range(keys):
            at = key * STRIP + lane
            weight = load(weights, at) * inverse
            slope = weight * (load(slopes, at) - mean)
            if key >= plain:
                if len(visible):
                    slope = where(load(visible, at) != 0, slope, 0)
                slope = where(horizon >= key, slope, 0)
            store(weights, at, weight)
            store(slopes, at, slope)


def backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray | None,
    mask: np.ndarray | None,
    scale: float | None,
    is_causal: bool,
    bias_keys: int,
    dquery: np.ndarray,
    dkey: np.ndarray,
    dvalue: np.ndarray,
    dbias: np.ndarray,
) -> None:
    p = describe(query, key, scale, is_causal)
    keys, values = _scratch(p.s, p.width), _scratch(p.s, p.width)
    dkeys, dvalues = _scratch(p.s, p.width), _scratch(p.s, p.width)
    softmax, slopes = _softmax_arrays(p, bias is not None, mask is not None), _scratch(p.s, PITCH)
    columns, rows = _scratch(p.h, PITCH), _scratch(2 * PITCH, p.width)
    queries, grads = (rows, ZERO, p.width), (rows, STRIP * p.width, p.width)
    weight, slope = (softmax.weights, ZERO, PITCH), (slopes, ZERO, PITCH)
    start, stop = share(task, n_tasks, query.size // (p.t * p.h))
    for head in range(start, stop):
        whole = Strip(head // p.n, head % p.n, 0, p.t)
        is_finite = _copy((keys, ZERO, p.width), key_rows(key, p, whole), p.s, p.h, 1.0)
        is_finite &= _copy((values, ZERO, p.width), key_rows(value, p, whole), p.s, p.h, 1.0)
        dkeys[:] = dvalues[:] = 0
        for first in range(0, p.t, STRIP):
            strip = Strip(whole.batch, whole.head, first, min(STRIP, p.t - first))
            may_skip = _copy(queries, query_rows(query, p, strip), strip.size, p.h, p.scale)
            may_skip &= _copy(grads, query_rows(grad, p, strip), strip.size, p.h, 1.0) & is_finite
            if bias is not None:
                _spread(softmax.biases, bias, find_plane(bias, query.shape, strip), p, strip)
            if mask is not None:
                _spread(softmax.visible, mask, find_plane(mask, query.shape, strip), p, strip)
            transpose((columns, ZERO, PITCH), queries, strip.size, p.h)
            seen = _weigh(softmax, keys, columns, p, strip, may_skip)
            over_queries, over_features = (seen, p.h, strip.size), (seen, strip.size, p.h)
            transpose((columns, ZERO, PITCH), grads, strip.size, p.h)
            _multiply(
                slope, (values, ZERO, p.width), (columns, ZERO, PITCH), over_features, False, False
            )
            _softmax_backward(slopes, softmax, seen, p, strip)
            if bias_keys:
                slopes[seen * STRIP :] = 0
                transpose((dbias.ravel(), (head * p.t + first) * p.s, p.s), slope, p.s, strip.size)
            _multiply((dvalues, ZERO, p.width), weight, grads, over_queries, False, True)
            _multiply((dkeys, ZERO, p.width), slope, queries, over_queries, False, True)
            factors = splat(slopes, p.scale, STRIP)
            _mix(query_rows(dquery, p, strip), columns, slopes, keys, factors, seen, p, strip)
        _copy(key_rows(dkey, p, whole), (dkeys, ZERO, p.width), p.s, p.h, 1.0)
        _copy(key_rows(dvalue, p, whole), (dvalues, ZERO, p.width), p.s, p.h, 1.0)
