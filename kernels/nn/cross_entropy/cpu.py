"""Numba kernels of `nn::cross_entropy`. Tasks share the rows."""

import numpy as np

from jdispatch.simd import LANES, load, share, should_stream, splat, write

from ..shared.cpu_rows import exponentiate


def forward(
    task: int, n_tasks: int, logits: np.ndarray, labels: np.ndarray, loss: np.ndarray
) -> None:
    n = logits.shape[-1]
    first, last = share(task, n_tasks, labels.size)
    for row in range(first, last):
        label = np.int64(labels.flat[row])
        if 0 <= label < n:
            peak, total = exponentiate(logits, row * n, n, None)
            loss.flat[row] = np.log(total) - (logits.flat[row * n + label] - peak)
        else:
            loss.flat[row] = np.nan


def backward(
    task: int,
    n_tasks: int,
    grad: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    dlogits: np.ndarray,
) -> None:
    n = logits.shape[-1]
    first, last = share(task, n_tasks, labels.size)
    terms, streams = np.empty(n + LANES, np.float32), should_stream(dlogits, 2)
    for row in range(first, last):
        start, label = row * n, np.int64(labels.flat[row])
        if not 0 <= label < n:
            for j in range(0, n, LANES):
                write(dlogits, start + j, n - j, splat(dlogits, 0), streams)
            continue
        g = grad.flat[row]
        factor = g / exponentiate(logits, start, n, terms)[1]
        for j in range(0, n, LANES):
            write(dlogits, start + j, n - j, load(terms, j) * factor, streams)
        dlogits.flat[start + label] = terms[label] * factor - g
