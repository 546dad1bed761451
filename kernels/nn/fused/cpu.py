"""The Numba kernels of the fused operators, which are convolutions with an ending."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..convolution.cpu import METHODS
from ..convolution.cpu_direct import convolve_dense
from ..shared.products import ZERO

Ints = Sequence[int]
# With literals in their place, Numba would compile a method again for each kernel.
ONE: Any = np.int64(1)
NO: Any = np.False_


def conv2d(method: str) -> Callable[..., None]:
    convolve = METHODS[method]

    def kernel(
        task: int, n_tasks: int, x: np.ndarray, filter: np.ndarray, affine: np.ndarray,
        strides: Ints, paddings: Ints, dilations: Ints, groups: int, clip: Sequence[float],
        gated: bool, residual: np.ndarray | None, filters_first: bool, out: np.ndarray,
    ) -> None:  # fmt: skip
        source, (top, bottom, left, right) = x.reshape(-1), paddings
        shapes = (
            (x.shape[0], ONE, x.shape[1], x.shape[2], x.shape[3]),
            (out.shape[0], ONE, out.shape[1], out.shape[2], out.shape[3]),
        )
        size = filter.shape[2:] if filters_first else filter.shape[:2]
        settings = (
            (ONE, size[0], size[1]), (ONE, strides[0], strides[1]),
            (ZERO, ZERO, top, bottom, left, right), (ONE, dilations[0], dilations[1]),
            (ONE, ONE, ONE),
        )  # fmt: skip
        addend = source[:0] if residual is None else residual.reshape(-1)
        ending = affine.reshape(-1), addend, (np.float32(clip[0]), np.float32(clip[1]), gated)
        convolve(
            task, n_tasks, source, filter.reshape(-1), out.reshape(-1), shapes, settings,
            (groups, NO, filters_first), ending,
        )  # fmt: skip

    return kernel


def linear(
    task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, affine: np.ndarray,
    residual: np.ndarray | None, transposed: bool, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    source, ones = x.reshape(-1), (ONE, ONE, ONE)
    shapes = (ONE, ONE, ONE, x.shape[0], x.shape[1]), (ONE, ONE, ONE, out.shape[0], out.shape[1])
    addend = source[:0] if residual is None else residual.reshape(-1)
    ending = affine.reshape(-1), addend, (np.float32(clip[0]), np.float32(clip[1]), gated)
    settings = ones, ones, (ZERO, ZERO, ZERO, ZERO, ZERO, ZERO), ones, ones
    convolve_dense(
        task, n_tasks, source, weight.reshape(-1), out.reshape(-1), shapes, settings,
        (ONE, NO, transposed), ending,
    )  # fmt: skip
