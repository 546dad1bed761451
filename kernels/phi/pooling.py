"""Pooling of images."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from ._common import (
    Ints,
    Pads,
    aten,
    channels_first,
    channels_last,
    composite,
    in_format,
    one_of,
    pad,
    pads,
    positive_pair,
)


@composite(
    "pool2d(Tensor x, int[] ksize, str pooling_type, int[] strides=[1, 1], int[] paddings=[0, 0], "
    'bool ceil_mode=False, bool exclusive=True, str data_format="NCHW", '
    'bool global_pooling=False, bool adaptive=False, str padding_algorithm="EXPLICIT") -> Tensor'
)
def pool2d(
    x: Array,
    ksize: Ints,
    pooling_type: str,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> Array:
    """The maximum or the mean of each window. With `adaptive`, `ksize` is the result's size."""
    x = channels_last(x, data_format)
    average = one_of("pooling_type", pooling_type, "max", "avg") == "avg"
    if adaptive and not (average or global_pooling):
        raise jd.ArgumentError(
            "adaptive max pooling is refused: Paddle's kernel ignores `adaptive`"
        )
    if global_pooling or (adaptive and tuple(ksize) == (1, 1)):
        return in_format((aten.mean if average else aten.amax)(x, [1, 2], True), data_format)
    if adaptive:
        means = aten._adaptive_avg_pool2d(channels_first(x), positive_pair("ksize", ksize))
        return in_format(channels_last(means), data_format)

    window, strides = positive_pair("ksize", ksize), positive_pair("strides", strides)
    amounts = pads(padding_algorithm, paddings, x.shape[1:3], window, strides)
    exact, counts = [], []
    for size, length, stride, (before, after) in zip(x.shape[1:3], window, strides, amounts):
        windows = (size + before + after - length + ceil_mode * (stride - 1)) // stride + 1
        if windows < 1:
            raise jd.ShapeError(f"`ksize` {list(ksize)} exceeds images of {list(x.shape[1:3])}")
        starts = np.arange(windows) * stride - before
        exact.append((before, int(starts[-1]) + length - size))
        # Where the padding counts, Paddle takes that before the image for that after it.
        low, high = (0, size) if exclusive else (-before, size + before)
        counts.append(np.minimum(starts + length, high) - np.maximum(starts, low))
    if not average:
        return in_format(_window_maxima(x, window, strides, tuple(exact)), data_format)
    sums = _window_sums(pad(x, tuple(exact)), window, strides)
    return in_format(aten.div(sums, np.outer(*counts)[..., None].astype(x.dtype)), data_format)


def _window_sums(x: Array, window: Ints, strides: Ints) -> Array:
    if window == strides:
        batch, rows, columns, channels = x.shape
        split = batch, rows // window[0], window[0], columns // window[1], window[1], channels
        return aten.sum(x.reshape(split), [2, 4])
    return channels_last(aten.avg_pool2d(channels_first(x), window, strides, divisor_override=1))


def _window_maxima(x: Array, window: Ints, strides: Ints, amounts: Pads) -> Array:
    if all(after <= before <= length // 2 for (before, after), length in zip(amounts, window)):
        # Even padding gives the same windows, and perhaps some more, without a padded copy.
        rows, columns = (
            (size + sum(amount) - length) // stride + 1
            for size, amount, length, stride in zip(x.shape[1:3], amounts, window, strides)
        )
        before = [amount[0] for amount in amounts]
        return jd.ops.nn.max_pool2d(x, window, strides, before)[:, :rows, :columns]
    return jd.ops.nn.max_pool2d(pad(x, amounts, float(jnp.finfo(x.dtype).min)), window, strides)
