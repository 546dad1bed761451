"""Convolutions, and the folding of image patches. Channels come first."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from .arguments import Ints, along, one_of, require_rank, require_shape, spread
from .dtypes import COMPLEX, FLOAT, INTEGER, cast, require, require_same, widen, working
from .indexing import add_at


def _reaches(weight: Array, dilation: Ints) -> list[int]:
    """How far the kernel's last tap lies from its first."""
    return [gap * (k - 1) for k, gap in zip(weight.shape[2:], dilation)]


def _direct(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Array:
    if any(n + 2 * p <= r for n, p, r in zip(x.shape[2:], padding, _reaches(weight, dilation))):
        raise jd.ShapeError(f"the kernel {weight.shape} is larger than the padded input {x.shape}")
    edges = [(p, p) for p in padding]
    return lax.conv_general_dilated(x, weight, stride, edges, None, dilation, None, groups)


def _transposed(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, extra: Ints, groups: int
) -> Array:
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation)):
        raise jd.ArgumentError("`output_padding` must be smaller than `stride` or `dilation`")
    inputs, outputs, *size = weight.shape
    is_plain = {groups, *dilation} == {1} and not any([*padding, *extra]) and weight.size
    if is_plain and tuple(size) == tuple(stride):
        return _touching(x, weight)
    swapped = weight.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    flipped = lax.rev(swapped.reshape(groups * outputs, inputs // groups, *size), range(2, x.ndim))
    edges = [(r - p, r - p + e) for r, p, e in zip(_reaches(weight, dilation), padding, extra)]
    return lax.conv_general_dilated(
        x, flipped, [1] * len(size), edges, stride, dilation, None, groups
    )


def _touching(x: Array, weight: Array) -> Array:
    """A transposed convolution whose windows just touch: each pixel becomes a block of pixels."""
    (batch, _, *pixels), (inputs, outputs, *size), rank = x.shape, weight.shape, x.ndim - 2
    pointwise = jnp.moveaxis(weight, (0, 1), (-1, -2)).reshape(-1, inputs, *[1] * rank)
    last = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(last, tuple(range(rank + 2)), last)
    blocks = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1), pointwise, [1] * rank, "VALID", dimension_numbers=layout
    ).reshape(batch, *pixels, *size, outputs)
    order = [axis for pixel in range(1, rank + 1) for axis in (pixel, pixel + rank)]
    image = blocks.transpose(0, *order, 2 * rank + 1)
    return jnp.moveaxis(image.reshape(batch, *map(operator.mul, pixels, size), outputs), -1, 1)


_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, "
    "SymInt[] output_padding, SymInt groups"
)


@jd.op(f"aten::convolution(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    require_rank("weight", weight, 3, 4, 5)
    require_rank("input", x, weight.ndim)
    require("`input`", x.dtype, INTEGER, FLOAT, COMPLEX)
    require_same(input=x, weight=weight, bias=bias)
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if groups < 1 or weight.shape[0] % groups or x.shape[1] != channels:
        raise jd.ShapeError(
            f"`weight` {weight.shape} in {groups} groups does not fit the channels of {x.shape}"
        )
    rank = x.ndim - 2
    stride, dilation = spread("stride", stride, rank), spread("dilation", dilation, rank)
    padding = spread("padding", padding, rank, minimum=0)
    if transposed:
        extra = spread("output_padding", output_padding, rank, minimum=0)
        out = _transposed(x, weight, stride, padding, dilation, extra, groups)
    else:
        out = _direct(x, weight, stride, padding, dilation, groups)
    require_shape("bias", bias, out.shape[1:2])
    return out if bias is None else out + along(bias, 1, out.ndim)


@jd.op(
    "aten::convolution_backward(Tensor grad_output, Tensor input, Tensor weight, "
    f"SymInt[]? bias_sizes, {_GEOMETRY}, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Any, *geometry_and_mask: Any
) -> tuple[Array, Array, Array]:
    *geometry, _ = geometry_and_mask
    out, pull_back = jax.vjp(lambda x, w: convolution(x, w, None, *geometry), x, weight)
    require_shape("grad_output", grad, out.shape)
    dx, dweight = pull_back(grad.conj())  # PyTorch's complex gradients are JAX's, conjugated.
    return dx.conj(), dweight.conj(), grad.sum((0, *range(2, grad.ndim)))


def _maybe_unbatched(rank: int, x: Array, *arguments: Any) -> Array:
    require_rank("input", x, rank + 1, rank + 2)
    return convolution(x, *arguments) if x.ndim == rank + 2 else convolution(x[None], *arguments)[0]


def _define_convolutions(rank: int) -> None:
    ones, zeros, ints = [1] * rank, [0] * rank, f"SymInt[{rank}]"
    start = f"Tensor input, Tensor weight, Tensor? bias=None, {ints} stride={ones}"
    end = f"{ints} dilation={ones}, SymInt groups=1) -> Tensor"

    @jd.op(
        f"aten::conv{rank}d({start}, {ints} padding={zeros}, {end}", composite=True, preferred=True
    )
    def conv(
        x: Array, weight: Array, bias: Any, stride: Ints, padding: Ints, dilation: Ints, groups: int
    ) -> Array:
        return _maybe_unbatched(
            rank, x, weight, bias, stride, padding, dilation, False, [0], groups
        )

    @jd.op(f'aten::conv{rank}d.padding({start}, str padding="valid", {end}', composite=True)
    def conv_by_name(
        x: Array, weight: Array, bias: Any, stride: Ints, padding: str, dilation: Ints, groups: int
    ) -> Array:
        if one_of("padding", padding, ("valid", "same")) == "valid":
            return conv(x, weight, bias, stride, zeros, dilation, groups)
        if any(step != 1 for step in stride):
            raise jd.ArgumentError(f'`padding="same"` needs a stride of 1, not {list(stride)}')
        require_rank("weight", weight, rank + 2)
        reaches = _reaches(weight, spread("dilation", dilation, rank))
        if any(reach % 2 for reach in reaches):  # The odd one goes at the end.
            x = jd.ops.aten.constant_pad_nd(x, [n for r in reversed(reaches) for n in (0, r % 2)])
        return conv(x, weight, bias, stride, [reach // 2 for reach in reaches], dilation, groups)

    @jd.op(
        f"aten::conv_transpose{rank}d{'.input' * (rank > 1)}({start}, {ints} padding={zeros}, "
        f"{ints} output_padding={zeros}, SymInt groups=1, {ints} dilation={ones}) -> Tensor",
        composite=True,
    )
    def conv_transpose(x: Array, weight: Array, bias: Any, *geometry: Any) -> Array:
        stride, padding, extra, groups, dilation = geometry
        return _maybe_unbatched(
            rank, x, weight, bias, stride, padding, dilation, True, extra, groups
        )


for _rank in (1, 2, 3):
    _define_convolutions(_rank)


@jd.op(
    "aten::col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, "
    "int[2] padding, int[2] stride) -> Tensor"
)
def col2im(
    x: Array, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Array:
    """Sums columns of patches into the image that they were cut from."""
    require_rank("self", x, 2, 3)
    size, kernel = spread("output_size", size, 2), spread("kernel_size", kernel, 2)
    steps = (
        spread("dilation", dilation, 2),
        spread("padding", padding, 2, 0),
        spread("stride", stride, 2),
    )
    # For each of the two axes, the pixel under each tap of each patch.
    rows, columns = (
        np.arange(k)[:, None] * gap + np.arange(-pad, n + pad - gap * (k - 1), step)
        for n, k, gap, pad, step in zip(size, kernel, *steps)
    )
    taps, patches = math.prod(kernel), (rows.shape[1], columns.shape[1])
    if x.shape[-2] % taps or x.shape[-1] != math.prod(patches) or 0 in patches:
        raise jd.ShapeError(f"`self` {x.shape} is not {patches} patches of {kernel} pixels")
    leading = (*x.shape[:-2], x.shape[-2] // taps)
    image = jnp.zeros((*leading, *size), working(x.dtype))
    place = image.at[..., rows[:, None, :, None], columns[None, :, None, :]]
    pixels = widen(x).reshape(*leading, *kernel, *patches)
    return cast(add_at(place, pixels, mode="drop", wrap_negative_indices=False), x.dtype)
