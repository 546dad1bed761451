"""Convolutions of images."""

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
    pad,
    pads,
    positive_pair,
)

_SETTINGS = (
    'int[] strides=[1, 1], int[] paddings=[0, 0], str padding_algorithm="EXPLICIT", '
    'int[] dilations=[1, 1], int groups=1, str data_format="NCHW"'
)


def geometry(
    x: Array, filter: Array, strides: Ints, paddings: Ints, algorithm: str, dilations: Ints
) -> tuple[Ints, Pads, Ints]:
    """The checked strides, padding and dilations for NHWC images."""
    if filter.ndim != 4 or not filter.size:
        raise jd.ShapeError(f"`filter` has shape {list(filter.shape)}, but needs 4 non-empty axes")
    strides = positive_pair("strides", strides)
    dilations = (1, 1) if algorithm == "SAME" else positive_pair("dilations", dilations)
    return strides, pads(algorithm, paddings, x.shape[1:3], filter.shape[2:], strides), dilations


def convolve(
    x: Array, filter: Array, strides: Ints, amounts: Pads, dilations: Ints, groups: int
) -> Array:
    """Convolves NHWC images with an OIHW filter."""
    shared = [min(amount) for amount in amounts]
    x = pad(x, tuple((before - n, after - n) for (before, after), n in zip(amounts, shared)))
    y = aten.convolution(
        channels_first(x), filter, None, strides, shared, dilations, False, [0, 0], groups
    )
    return channels_last(y)


@composite(f"conv2d(Tensor input, Tensor filter, {_SETTINGS}) -> (Tensor output)")
def conv2d(
    input: Array,
    filter: Array,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Array:
    """`filter` is [out, in / groups, rows, columns] in either format. "SAME" ignores dilations."""
    x = channels_last(input, data_format)
    settings = geometry(x, filter, strides, paddings, padding_algorithm, dilations)
    return in_format(convolve(x, filter, *settings, groups), data_format)


@composite(
    f"conv2d_transpose(Tensor input, Tensor filter, {_SETTINGS}, int[] output_padding=[], "
    "int[] output_size=[]) -> (Tensor output)"
)
def conv2d_transpose(
    input: Array,
    filter: Array,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
    output_padding: Ints,
    output_size: Ints,
) -> Array:
    """`filter` is [in, out / groups, rows, columns]. `output_size` overrides `output_padding`."""
    x = channels_last(input, data_format)
    strides, amounts, dilations = geometry(
        x, filter, strides, paddings, padding_algorithm, dilations
    )
    whole = aten.convolution(
        channels_first(x), filter, None, strides, [0, 0], dilations, True, [0, 0], groups
    )
    least = [size - sum(amount) for size, amount in zip(whole.shape[2:], amounts)]
    extra = output_padding or (0, 0)
    if output_size:
        extra = [size - n for size, n in zip(positive_pair("output_size", output_size), least)]
    limits = strides if output_size else tuple(map(max, strides, dilations))
    if len(extra) != 2 or not all(
        0 <= e < m and n + e > 0 for e, m, n in zip(extra, limits, least)
    ):
        raise jd.ShapeError(
            f"`output_size` {list(output_size)} or `output_padding` {list(output_padding)} is out "
            f"of range: the result is {least}, and may grow by less than {list(limits)}"
        )
    crop = tuple((-before, more - after) for (before, after), more in zip(amounts, extra))
    return in_format(pad(channels_last(whole), crop), data_format)
