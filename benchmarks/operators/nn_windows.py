"""Convolutions and poolings, written in plain JAX and raced under `jd.accelerate`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from jax import lax

from .case import SIZES, Case, accelerated, normal, torch

Shape = tuple[int, ...]


def _label(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _in_torchs_best_layout(x: Any, w: Any) -> tuple[Any, Any]:
    """The same values, with the weight's memory ordered as for `channels_last`."""
    return x, w.movedim(-1, 0).contiguous().movedim(0, -1)


def _convolution(
    name: str, size: str, image: Shape, side: int, filters: int, stride: int = 1, groups: int = 1,
    channels_first: bool = False,
) -> Case:  # fmt: skip
    rank, axes = len(image) - 2, "DHW"[5 - len(image) :]
    depth = image[1 if channels_first else -1] // groups
    weight = (
        (filters, depth, *[side] * rank) if channels_first else (*[side] * rank, depth, filters)
    )
    layout = None if channels_first else (f"N{axes}C", f"{axes}IO", f"N{axes}C")

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        edges = [(side // 2, side // 2)] * rank
        return lax.conv_general_dilated(x, w, [stride] * rank, edges, None, None, layout, groups)

    def in_torch(x: Any, w: Any) -> Any:
        convolve, settings = getattr(torch, f"conv{rank}d"), (None, stride, side // 2, 1, groups)
        if channels_first:
            return convolve(x, w, *settings)
        return convolve(x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), *settings).movedim(1, -1)

    return accelerated(
        f"nn::{name}", size, f"{_label(image)} to {filters}, window {side}, stride {stride}",
        lambda rng: (normal(rng, *image), normal(rng, *weight)), plain, torch={"conv": in_torch},
        to_torch=None if channels_first else _in_torchs_best_layout, gradient=(0, 1), target=1.3,
    )  # fmt: skip


def _transposed(size: str, image: Shape, filters: int) -> Case:
    def in_torch(x: Any, w: Any) -> Any:
        return torch.conv_transpose2d(x.movedim(-1, 1), w.permute(3, 2, 0, 1), None, 2, 1).movedim(
            1, -1
        )

    return accelerated(
        "nn::conv transposed", size, f"{_label(image)} to {filters}, window 4, stride 2",
        lambda rng: (normal(rng, *image), normal(rng, 4, 4, filters, image[-1])),
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True),
        torch={"conv": in_torch}, to_torch=_in_torchs_best_layout, gradient=(0, 1), target=1.3,
    )  # fmt: skip


def _in_a_loop(size: str, image: Shape) -> Case:
    """Four steps of a recurrent convolution."""

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        step = functools.partial(lax.conv_general_dilated, dimension_numbers=layout)
        return lax.scan(lambda x, _: (step(x, w, (1, 1), "SAME"), None), x, length=4)[0]

    def in_torch(x: Any, w: Any) -> Any:
        x = x.movedim(-1, 1)
        for _ in range(4):
            x = torch.conv2d(x, w.permute(3, 2, 0, 1), None, 1, 1)
        return x.movedim(1, -1)

    return accelerated(
        "nn::conv in a loop", size, f"{_label(image)}, window 3, 4 steps",
        lambda rng: (normal(rng, *image), normal(rng, 3, 3, image[-1], image[-1]) / 16), plain,
        torch={"conv": in_torch}, to_torch=_in_torchs_best_layout, gradient=(0, 1), target=1.3,
    )  # fmt: skip


def _filter_in_torch(x: Any, w: Any, padding: int) -> Any:
    convolve, flipped = getattr(torch, f"conv{x.ndim}d"), w.flip(tuple(range(w.ndim)))
    return convolve(x[None, None], flipped[None, None], None, 1, padding)[0, 0]


def _image_filter(size: str, side: int) -> Case:
    return accelerated(
        "nn::conv of one image", size, f"{side} x {side}, window 7",
        lambda rng: (normal(rng, side, side), normal(rng, 7, 7)),
        functools.partial(jax.scipy.signal.convolve2d, mode="same"),
        torch={"conv": functools.partial(_filter_in_torch, padding=3)},
        numpy={"ndimage": functools.partial(scipy.ndimage.convolve, mode="constant")}, target=1.3,
    )  # fmt: skip


def _signal_filter(size: str, length: int) -> Case:
    return accelerated(
        "nn::conv of one signal", size, f"{length}, window 65",
        lambda rng: (normal(rng, length), normal(rng, 65)), jnp.convolve,
        torch={"conv": functools.partial(_filter_in_torch, padding=64)},
        numpy={"convolve": np.convolve}, target=1.3,
    )  # fmt: skip


def _pooling(name: str, size: str, image: Shape, channels_first: bool = False) -> Case:
    rank = len(image) - 2
    window = (1, 1, *[2] * rank) if channels_first else (1, *[2] * rank, 1)

    def in_torch(x: Any) -> Any:
        pool = getattr(torch.nn.functional, f"max_pool{rank}d")
        return pool(x, 2) if channels_first else pool(x.movedim(-1, 1), 2).movedim(1, -1)

    return accelerated(
        f"nn::{name}", size, f"{_label(image)}, window 2", lambda rng: (normal(rng, *image),),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"),
        torch={"max_pool": in_torch}, gradient=(0,),
    )  # fmt: skip


def cases() -> Iterator[Case]:
    small, medium, large = SIZES[1:]
    yield _convolution("conv", small, (4, 14, 14, 16), 3, 32)
    yield _convolution("conv", medium, (8, 28, 28, 64), 3, 64)
    yield _convolution("conv", large, (16, 28, 28, 96), 3, 128)
    yield _convolution("conv strided", medium, (8, 32, 32, 64), 3, 128, stride=2)
    yield _convolution("conv channels first", medium, (8, 64, 28, 28), 3, 64, channels_first=True)
    yield _convolution("conv grouped", medium, (2, 28, 28, 128), 3, 128, groups=8)
    yield _convolution("conv depthwise 1-D", medium, (8, 256, 512), 5, 256, 1, 256, True)
    yield _convolution("conv 3-D", medium, (2, 20, 20, 20, 16), 3, 16)
    yield _convolution("conv 1 x 1", medium, (16, 24, 24, 32), 1, 192)
    yield _convolution("conv of one channel", medium, (32, 28, 28, 1), 3, 32)
    yield _transposed(medium, (8, 16, 16, 64), 32)
    yield _in_a_loop(medium, (4, 16, 16, 32))
    yield from map(_image_filter, (small, medium, large), (64, 512, 1280))
    yield _signal_filter(medium, 300_000)
    images = (4, 14, 14, 32), (16, 32, 32, 64), (32, 56, 56, 64)
    yield from (_pooling("max_pool", *pair) for pair in zip(SIZES[1:], images))
    yield _pooling("max_pool channels first", medium, (16, 64, 32, 32), channels_first=True)
    yield _pooling("max_pool 3-D", medium, (2, 32, 32, 32, 16))
