"""The Numba kernel of `nn::conv3d`, and the methods that it and the fused operators choose from."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jdispatch as jd
from jdispatch.simd import aligned_empty

from . import cpu_direct, cpu_planes, cpu_strips, cpu_winograd
from .choices import STRIP_WIDTHS

METHODS: dict[str, Callable[..., None]] = {
    "dense": cpu_direct.convolve_dense,
    "lanewise": cpu_direct.convolve_lanes,
    "planes": cpu_planes.convolve,
    **{f"strips of {taps}": cpu_strips.convolver(taps, True) for taps in STRIP_WIDTHS},
    **{f"summed strips of {taps}": cpu_strips.convolver(taps, False) for taps in STRIP_WIDTHS},
    "winograd": cpu_winograd.convolve,
}


@jd.numba_helper
def _ending(bias: np.ndarray, nothing: np.ndarray, out: np.ndarray) -> Any:
    """It adds `bias`, or does nothing if that is empty."""
    count, real = len(bias), bias.dtype.type
    affine = aligned_empty(4 * count, out)
    for i in range(count):
        affine[i], affine[count + i] = 1, bias[i]
        affine[2 * count + i], affine[3 * count + i] = 1, 0
    # Read-only, as the fused operators' is: all kernels then share what Numba makes of a method.
    return affine if count else nothing, nothing, (real(-np.inf), real(np.inf), count < 0)


def conv3d(method: str) -> Callable[..., None]:
    convolve = METHODS[method]

    def kernel(
        task: int, n_tasks: int, input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None,
        stride: Any, padding: Any, dilation: Any, input_dilation: Any, groups: int,
        channels_first: bool, filters_first: bool, out: np.ndarray,
    ) -> None:  # fmt: skip
        x, size = input.reshape(-1), weight.shape[2:] if filters_first else weight.shape[:3]
        y = out.reshape(-1)
        ending = _ending(x[:0] if bias is None else bias, x[:0], y)
        convolve(
            task, n_tasks, x, weight.reshape(-1), y, (input.shape, out.shape),
            (size, stride, padding, dilation, input_dilation),
            (groups, channels_first, filters_first), ending,
        )  # fmt: skip

    return kernel
