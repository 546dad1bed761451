"""The Numba kernel of `nn::attention` for too few queries to fill a strip. Lanes are features."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import (
    LANES,
    exp_nonpositive,
    fma,
    load_first,
    prefetch,
    share,
    splat,
    store,
    store_first,
    sum_lanes,
)

from ..shared.cpu_rows import peak_of
from ..shared.products import from_bits
from .cpu_layout import ROWS_AHEAD, Strip, describe, find_plane, key_rows, query_rows
from .traced import MASKED_LOGIT

# So many values are added up apart, for accuracy, and fetched ahead.
DEPTH = 64


@jd.numba_helper
def _find_row(array: np.ndarray, shape: tuple[int, ...], strip: Strip) -> tuple[int, int]:
    """Where a query's row of a bias or a mask starts, and the step from one key to the next."""
    rows, columns = array.shape[-2:]
    return (find_plane(array, shape, strip) * rows + strip.first % rows) * columns, min(
        columns - 1, 1
    )


def forward(is_bfloat16: bool) -> Callable[..., None]:
    @jd.numba_helper(inline=True, borrows=True)
    def read(array: np.ndarray, at: int, count: int) -> Any:
        if is_bfloat16:
            return from_bits(load_first(array, at, count, 0, LANES))
        return load_first(array, at, count, 0)

    def kernel(
        task: int, n_tasks: int, query: np.ndarray, key: np.ndarray, value: np.ndarray,
        bias: np.ndarray | None, mask: np.ndarray | None, scale: float | None, is_causal: bool,
        out: np.ndarray,
    ) -> None:  # fmt: skip
        p = describe(query, key, scale, is_causal)
        logits, weights = np.empty(p.s, np.float32), np.empty(p.s + LANES, np.float32)
        start, stop = share(task, n_tasks, query.size // p.h)
        for number in range(start, stop):
            head = number // p.t
            strip = Strip(head // p.n, head % p.n, number % p.t, 1)
            _, own, _ = query_rows(query, p, strip)
            _, first, step = key_rows(key, p, strip)
            biases = (0, 0) if bias is None else _find_row(bias, query.shape, strip)
            masks = (0, 0) if mask is None else _find_row(mask, query.shape, strip)
            for i in range(p.s):
                logits[i] = MASKED_LOGIT
                if is_causal and i > strip.first:
                    continue
                if mask is not None and not mask.flat[masks[0] + i * masks[1]]:
                    continue
                at, product = first + i * step, splat(query, 0)
                for j in range(0, p.h, LANES):
                    prefetch(key, at + ROWS_AHEAD * step + j)
                    part = read(key, at + j, p.h - j)
                    product = fma(load_first(query, own + j, p.h - j, 0), part, product)
                logits[i] = sum_lanes(product) * np.float32(p.scale)
                if bias is not None:
                    logits[i] += bias.flat[biases[0] + i * biases[1]]
            peak, total = peak_of(logits, 0, p.s), 0.0
            for i in range(0, p.s, LANES):
                terms = exp_nonpositive(load_first(logits, i, p.s - i, -np.inf) - peak)
                store(weights, i, terms)
                total += sum_lanes(terms)
            inverse = np.float32(1 / total)
            for run in range(0, p.s, DEPTH):
                end = min(run + DEPTH, p.s)
                for j in range(0, p.h, LANES):
                    # Two sums, so that neither waits for its last step.
                    even = odd = splat(out, 0)
                    for i in range(run, end - 1, 2):
                        at = first + i * step + j
                        prefetch(value, at + DEPTH * step)
                        prefetch(value, at + (DEPTH + 1) * step)
                        even = fma(read(value, at, p.h - j), weights[i] * inverse, even)
                        odd = fma(read(value, at + step, p.h - j), weights[i + 1] * inverse, odd)
                    if (end - run) % 2:
                        last = read(value, first + (end - 1) * step + j, p.h - j)
                        even = fma(last, weights[end - 1] * inverse, even)
                    before = load_first(out, own + j, p.h - j if run else 0, 0)
                    store_first(out, own + j, p.h - j, before + even + odd)

    return kernel
