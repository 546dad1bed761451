"""Depthwise convolution, max pooling, embedding bags and non-maximum suppression."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd

from .case import SIZES, Case, normal, torch


def stock_depthwise(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
    padding, layout = [(w.shape[0] // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w[:, :, None], (stride, stride), padding, None, None, layout, x.shape[-1]
    )


def shifted_depthwise(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
    """What a user who knows XLA's CPU convolution writes instead."""
    (height, width), side = x.shape[1:3], (w.shape[0] // 2,) * 2
    x = jnp.pad(x, ((0, 0), side, side, (0, 0)))
    return sum(
        x[:, i : i + height : stride, j : j + width : stride] * w[i, j]
        for i, j in np.ndindex(w.shape[:2])
    )


def stock_max_pool(x: jax.Array) -> jax.Array:
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def _channels_first(form: Any, x: Any, *others: Any, **options: Any) -> Any:
    """Views alone: PyTorch sees its `channels_last` memory format, its fastest."""
    return form(x.permute(0, 3, 1, 2), *others, **options).permute(0, 2, 3, 1)


def _torch_depthwise(x: Any, w: Any) -> Any:
    filters = w.permute(2, 0, 1)[:, None]
    return _channels_first(torch.conv2d, x, filters, padding=1, groups=len(filters))


def _depthwise(size: str, shape: tuple[int, ...]) -> Case:
    return Case(
        "nn::depthwise_conv2d",
        size,
        f"{' x '.join(map(str, shape))}, 3 x 3",
        lambda rng: (normal(rng, *shape), normal(rng, 3, 3, shape[-1])),
        ours=lambda x, w: jd.ops.nn.depthwise_conv2d(x, w, padding=1),
        stock={"conv": stock_depthwise, "shifted": shifted_depthwise},
        torch={"conv2d": _torch_depthwise},
        to_torch=lambda x, w: (x, w.permute(2, 0, 1).contiguous().permute(1, 2, 0)),
        gradient=(0, 1),
    )


def _max_pool(size: str, shape: tuple[int, ...], data: str = "random") -> Case:
    def arguments(rng: np.random.Generator) -> tuple[np.ndarray]:
        x = normal(rng, *shape)
        return ({"sorted": np.sort(x, None).reshape(shape), "constant": x * 0}.get(data, x),)

    return Case(
        "nn::max_pool2d",
        size,
        f"{' x '.join(map(str, shape))}, 3 x 3, stride 2",
        arguments,
        ours=lambda x: jd.ops.nn.max_pool2d(x, 3, 2, 1),
        stock={"reduce_window": stock_max_pool},
        torch={"max_pool2d": lambda x: _channels_first(torch.max_pool2d, x, 3, 2, 1)},
        gradient=(0,),
        data=data,
        compile_torch=size in ("medium", "large"),  # Compiled, it skips the indices.
    )


def _embedding_bag(size: str, shape: tuple[int, ...], data: str = "random") -> Case:
    rows, columns, bags, length = shape

    def arguments(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        indices = rng.integers(0, rows, (bags, length))
        if data == "skewed":
            indices = rng.zipf(1.2, indices.shape) % rows
        elif data == "constant":
            indices *= 0
        return indices.astype(np.int32), normal(rng, rows, columns)

    return Case(
        "nn::embedding_bag",
        size,
        f"{bags} bags of {length} from {rows} x {columns}",
        arguments,
        ours=lambda indices, table: jd.ops.nn.embedding_bag(indices, table, mode="sum"),
        stock={"gather": lambda indices, table: table[indices].sum(1)},
        torch={"bag": lambda *both: torch.nn.functional.embedding_bag(*both, mode="sum")},
        gradient=(1,),
        data=data,
    )


def _nms_in_jax(boxes: jax.Array, scores: jax.Array) -> jax.Array:
    with jd.use_kernel(jd.ops.nn.nms, "default"):
        return jd.ops.nn.nms(boxes, scores, 0.5)


def _boxes(count: int, data: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    corners, sides = rng.integers(0, 500, (count, 2)), rng.integers(30, 180, (count, 2))
    boxes = np.hstack([corners, corners + sides]).astype(np.float32)
    scores = normal(rng, count)
    if data == "constant":
        return np.broadcast_to(boxes[0], boxes.shape), scores * 0
    return boxes, np.sort(scores) if data == "sorted" else scores


def _nms(size: str, count: int, data: str = "random") -> Case:
    # JAX, PyTorch and NumPy have no such operator, so this race counts in no mean.
    return Case(
        "nn::nms",
        size,
        f"{count} boxes",
        functools.partial(_boxes, count, data),
        ours=lambda boxes, scores: jd.ops.nn.nms(boxes, scores, 0.5),
        stock={},
        reference=_nms_in_jax,
        data=data,
    )


def cases() -> Iterator[Case]:
    layers = (1, 2, 2, 2), (1, 14, 14, 96), (4, 28, 28, 192), (8, 56, 56, 96)
    yield from map(_depthwise, SIZES, layers)
    images = (1, 2, 2, 2), (1, 28, 28, 32), (2, 112, 112, 64), (8, 112, 112, 64)
    yield from map(_max_pool, SIZES, images)
    yield from (_max_pool("medium", images[2], data) for data in ("sorted", "constant"))
    bags = (4, 2, 2, 2), (1000, 32, 64, 10), (20_000, 64, 1024, 32), (100_000, 128, 2048, 50)
    yield from map(_embedding_bag, SIZES, bags)
    yield from (_embedding_bag("medium", bags[2], data) for data in ("skewed", "constant"))
    yield from map(_nms, SIZES, (2, 100, 1000, 6000))
    yield from (_nms("medium", 1000, data) for data in ("sorted", "constant"))
