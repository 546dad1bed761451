"""The Numba kernel of `nn::attention` for too few queries to fill a strip. Lanes are features."""

import numpy as np

import jdispatch as jd
from jdispatch.simd import LANES, fma, load_first, prefetch, share, splat, store_first, sum_lanes

from ..shared.cpu_rows import exponentiate
from .cpu import DEPTH, Strip, describe, find_plane, key_rows, query_rows
from .traced import MASKED_LOGIT

# The processor does not foresee reads that skip the other heads, so keys are asked for early.
LOOKAHEAD = 8


@jd.numba_helper
def _find_row(array: np.ndarray, shape: tuple[int, ...], strip: Strip) -> tuple[int, int]:
    """Where a query's row of a bias or a mask starts, and the step from one key to the next."""
    rows, columns = array.shape[-2:]
    return (find_plane(array, shape, strip) * rows + strip.first % rows) * columns, min(
        columns - 1, 1
    )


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
    logits, weights = np.empty(p.s, np.float32), np.empty(p.s + LANES, np.float32)
    start, stop = share(task, n_tasks, query.size // p.h)
    for number in range(start, stop):
        head = number // p.t
        strip = Strip(head // p.n, head % p.n, number % p.t, 1)
        _, own, _ = query_rows(query, p, strip)
        _, first, step = key_rows(key, p, strip)
        for i in range(p.s):
            at, product = first + i * step, splat(query, 0)
            for j in range(0, p.h, LANES):
                prefetch(key, at + LOOKAHEAD * step + j)
                prefetch(value, at + j)
                left = p.h - j
                product = fma(
                    load_first(query, own + j, left, 0), load_first(key, at + j, left, 0), product
                )
            logits[i] = sum_lanes(product) * np.float32(p.scale)
        if bias is not None:
            row, across = _find_row(bias, query.shape, strip)
            for i in range(p.s):
                logits[i] += bias.flat[row + i * across]
        if mask is not None:
            row, across = _find_row(mask, query.shape, strip)
            for i in range(p.s):
                logits[i] = logits[i] if mask.flat[row + i * across] else MASKED_LOGIT
        if is_causal:
            logits[strip.first + 1 :] = MASKED_LOGIT
        inverse = np.float32(1) / exponentiate(logits, 0, p.s, weights)[1]
        for run in range(0, p.s, DEPTH):
            for j in range(0, p.h, LANES):
                part = splat(out, 0)
                for i in range(run, min(run + DEPTH, p.s)):
                    row_part = load_first(value, first + i * step + j, p.h - j, 0)
                    part = fma(row_part, weights[i] * inverse, part)
                before = load_first(out, own + j, p.h - j if run else 0, 0)
                store_first(out, own + j, p.h - j, before + part)
