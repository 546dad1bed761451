"""Pooling of images."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jdispatch as jd

from ..windows import Window
from ._common import (
    Ints,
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
    # Unlike PyTorch, Paddle keeps a last window that starts after the image.
    spare = tuple((a, b + ceil_mode * (step - 1)) for (a, b), step in zip(amounts, strides))
    w = Window(x.shape[1:3], window, strides, spare, (1, 1), (1, 1))
    if min(w.output) < 1:
        raise jd.ShapeError(f"`ksize` {list(ksize)} exceeds images of {list(x.shape[1:3])}")
    w = w.with_output(w.output)
    if not average:
        return in_format(_window_maxima(x, w), data_format)
    counts = []
    for size, length, stride, (before, _), count in zip(
        w.image, window, strides, amounts, w.output
    ):
        starts = np.arange(count) * stride - before
        # Where the padding counts, Paddle takes that before the image for that after it.
        low, high = (0, size) if exclusive else (-before, size + before)
        counts.append(np.minimum(starts + length, high) - np.maximum(starts, low))
    sums = _window_sums(pad(x, w.padding), window, strides)
    return in_format(aten.div(sums, np.outer(*counts)[..., None].astype(x.dtype)), data_format)


def _window_sums(x: Array, window: Ints, strides: Ints) -> Array:
    if window == strides:
        batch, rows, columns, channels = x.shape
        split = batch, rows // window[0], window[0], columns // window[1], window[1], channels
        return aten.sum(x.reshape(split), [2, 4])
    return channels_last(aten.avg_pool2d(channels_first(x), window, strides, divisor_override=1))


def _window_maxima(x: Array, w: Window) -> Array:
    if all(side < length for sides, length in zip(w.padding, w.size) for side in sides):
        return jd.ops.nn.max_pool2d(x, w.size, w.stride, [max(side, 0) for side in w.flat_padding])
    # A window that lies wholly on the padding gives Paddle's lowest number, which is finite.
    return jd.ops.nn.max_pool2d(pad(x, w.padding, float(jnp.finfo(x.dtype).min)), w.size, w.stride)
