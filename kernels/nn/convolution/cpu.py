"""The Numba kernel of `nn::conv3d`, and the methods that it and the fused operators choose from."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd

from . import cpu_direct, cpu_winograd

METHODS: dict[str, Callable[..., None]] = {
    "dense": cpu_direct.convolve_dense,
    "lanewise": cpu_direct.convolve_lanes,
    "winograd": cpu_winograd.convolve,
}


@jd.numba_helper
def _adding(bias: np.ndarray, nothing: np.ndarray) -> Any:
    """The ending that only adds a bias."""
    count, real = len(bias), bias.dtype.type
    affine = np.empty(4 * count, bias.dtype)
    for i in range(count):
        affine[i], affine[count + i], affine[2 * count + i], affine[3 * count + i] = (
            1,
            bias[i],
            1,
            0,
        )
    return affine, nothing, (real(-np.inf), real(np.inf), False)


@jd.numba_helper
def _nothing(bias: None, nothing: np.ndarray) -> None:
    return None


def conv3d(method: str, has_bias: bool) -> Callable[..., None]:
    convolve = METHODS[method]
    ending: Any = _adding if has_bias else _nothing

    def kernel(
        task: int, n_tasks: int, input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None,
        stride: Any, padding: Any, dilation: Any, input_dilation: Any, groups: int,
        channels_first: bool, filters_first: bool, out: np.ndarray,
    ) -> None:  # fmt: skip
        x, size = input.reshape(-1), weight.shape[2:] if filters_first else weight.shape[:3]
        convolve(
            task, n_tasks, x, weight.reshape(-1), out.reshape(-1), (input.shape, out.shape),
            (size, stride, padding, dilation, input_dilation),
            (groups, channels_first, filters_first), ending(bias, x[:0]),
        )  # fmt: skip

    return kernel
