"""The Numba kernels of the fused operators, which are convolutions with an ending."""

from collections.abc import Callable, Sequence

import numpy as np

from ..convolution.cpu import METHODS
from ..convolution.cpu_direct import convolve_dense

Ints = Sequence[int]


def conv2d(method: str) -> Callable[..., None]:
    convolve = METHODS[method]

    def kernel(
        task: int, n_tasks: int, x: np.ndarray, filter: np.ndarray, affine: np.ndarray,
        strides: Ints, paddings: Ints, dilations: Ints, groups: int, clip: Sequence[float],
        gated: bool, residual: np.ndarray | None, filters_first: bool, out: np.ndarray,
    ) -> None:  # fmt: skip
        source, (top, bottom, left, right) = x.reshape(-1), paddings
        shapes = (
            (x.shape[0], 1, x.shape[1], x.shape[2], x.shape[3]),
            (out.shape[0], 1, out.shape[1], out.shape[2], out.shape[3]),
        )
        size = filter.shape[2:] if filters_first else filter.shape[:2]
        settings = (
            (1, size[0], size[1]), (1, strides[0], strides[1]),
            (0, 0, top, bottom, left, right), (1, dilations[0], dilations[1]), (1, 1, 1),
        )  # fmt: skip
        addend = source[:0] if residual is None else residual.reshape(-1)
        ending = affine.reshape(-1), addend, (np.float32(clip[0]), np.float32(clip[1]), gated)
        convolve(
            task, n_tasks, source, filter.reshape(-1), out.reshape(-1), shapes, settings,
            (groups, False, filters_first), ending,
        )  # fmt: skip

    return kernel


def linear(
    task: int, n_tasks: int, x: np.ndarray, weight: np.ndarray, affine: np.ndarray,
    residual: np.ndarray | None, transposed: bool, clip: Sequence[float], gated: bool,
    out: np.ndarray,
) -> None:  # fmt: skip
    source, ones = x.reshape(-1), (1, 1, 1)
    shapes = (1, 1, 1, x.shape[0], x.shape[1]), (1, 1, 1, out.shape[0], out.shape[1])
    addend = source[:0] if residual is None else residual.reshape(-1)
    ending = affine.reshape(-1), addend, (np.float32(clip[0]), np.float32(clip[1]), gated)
    convolve_dense(
        task, n_tasks, source, weight.reshape(-1), out.reshape(-1), shapes,
        (ones, ones, (0, 0, 0, 0, 0, 0), ones, ones), (1, False, transposed), ending,
    )  # fmt: skip
