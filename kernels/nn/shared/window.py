"""The geometry of a window that slides over channels-last images, with PyTorch's conventions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

Ints = Sequence[int]
Pair = tuple[int, int]
FLOATS = ("float32", "float64")


@dataclasses.dataclass(frozen=True)
class Window:
    """Each field has an entry for the rows and one for the columns."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, ...]
    """Before and after the image, with what `ceil_mode` adds."""
    output: tuple[int, ...]

    @property
    def taps(self) -> int:
        """How many pixels one window covers."""
        return self.size[0] * self.size[1]


def _pair(op: str, name: str, values: Ints) -> Pair:
    """The setting for the rows and for the columns, given both or one for both."""
    if len(values) not in (1, 2) or min(values) < 1:
        raise jd.ArgumentError(f"{op}: `{name}` must be one or two positive ints, not {values}")
    return values[0], values[-1]


def slide(
    op: str,
    image: Sequence[Any],
    size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool = False,
) -> Window:
    """Checks the arguments of the operator `op` for an image of (height, width) pixels."""
    size = _pair(op, "kernel_size", size)
    stride, dilation = _pair(op, "stride", stride), _pair(op, "dilation", dilation)
    if len(padding) not in (1, 2, 4) or any(side < 0 for side in padding):
        raise jd.ArgumentError(
            f"{op}: `padding` must be one int, (rows, columns) or (top, bottom, left, right), "
            f"none of them negative, not {padding}"
        )
    sides = [side for side in padding for _ in range(4 // len(padding))]
    paddings, output = [], []
    for axis, name in enumerate(("rows", "columns")):
        before, after = sides[2 * axis : 2 * axis + 2]
        step, extent = stride[axis], (size[axis] - 1) * dilation[axis] + 1
        padded = before + image[axis] + after
        count = (padded - extent) // step + 1
        if ceil_mode and (padded - extent) % step and count * step < before + image[axis]:
            after += count * step + extent - padded
            count += 1
        if isinstance(count, int) and count < 1:
            raise jd.ShapeError(
                f"{op}: the window spans {extent} {name}, but the padded image has {padded}; "
                "pad it more, and check that it is (..., height, width, channels)"
            )
        paddings.append((before, after))
        output.append(count)
    return Window(size, stride, dilation, tuple(paddings), tuple(output))


def check_gradient(op: str, grad: Any, image: Sequence[Any], *settings: Any) -> None:
    """Raises unless `grad` has a pixel for each position of the window that `slide` finds."""
    if len(image) != 2:
        raise jd.ArgumentError(f"{op}: `input_size` must be (height, width), not {image}")
    window = slide(op, image, *settings)
    if grad.shape[-3:-1] != window.output:
        raise jd.ShapeError(
            f"{op}: `grad` has {grad.shape[-3:-1]} pixels, but the result has {window.output}"
        )


@jd.numba_helper
def axis_setting(axis: int, stride: Ints, padding: Ints, dilation: Ints) -> tuple[int, int, int]:
    """The stride, the leading padding and the dilation of the rows (0) or the columns (1)."""
    return stride[-axis], padding[axis * len(padding) // 2], dilation[-axis]


def larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """`maximum`, for reductions. JAX 0.10 hands a plain one to a CPU library that loses NaN."""
    return -jnp.minimum(-a, -b) if jnp.issubdtype(a.dtype, jnp.floating) else jnp.maximum(a, b)


def image_rows(images: Any) -> Any:
    """How many rows of pixels there are in a whole batch."""
    return math.prod(images.shape[:-2])
