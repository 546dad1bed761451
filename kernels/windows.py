"""Where a sliding window lies on an image, for the convolutions and poolings of every namespace."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

import jdispatch as jd

Ints = Sequence[int]
Sides = tuple[tuple[int, int], ...]
_AXES = ("planes", "rows", "columns")


@dataclasses.dataclass(frozen=True)
class Window:
    """Each field has an entry for each axis that the window slides along."""

    image: tuple[Any, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Sides
    """Before and after the image. A negative amount crops it."""
    dilation: tuple[int, ...]
    """The distance between the window's taps."""
    input_dilation: tuple[int, ...]
    """The distance between the image's pixels, with nothing in the gaps."""

    @property
    def taps(self) -> int:
        """How many pixels one window covers."""
        return math.prod(self.size)

    @property
    def extent(self) -> tuple[int, ...]:
        """From the window's first tap to its last."""
        return tuple(map(_dilated, self.size, self.dilation))

    @property
    def padded(self) -> tuple[Any, ...]:
        """The image's size with its gaps and its padding."""
        sizes = map(_dilated, self.image, self.input_dilation)
        return tuple(size + sum(sides) for size, sides in zip(sizes, self.padding))

    @property
    def output(self) -> tuple[Any, ...]:
        """How many positions the window takes."""
        return tuple((n - k) // s + 1 for n, k, s in zip(self.padded, self.extent, self.stride))

    @property
    def flat_padding(self) -> tuple[int, ...]:
        return tuple(side for sides in self.padding for side in sides)

    def with_output(self, output: Sequence[Any]) -> "Window":
        """The window whose padding after the image is just enough for `output` positions."""
        axes = zip(self.padding, output, self.stride, self.extent, self.padded)
        padding = tuple((a, b + (n - 1) * s + k - size) for (a, b), n, s, k, size in axes)
        return dataclasses.replace(self, padding=padding)

    def rounded_up(self) -> "Window":
        """With a last position that hangs over the edge, unless it would start after the image."""
        padding = []
        for axis, (before, after) in enumerate(self.padding):
            step, spare = self.stride[axis], self.padded[axis] - self.extent[axis]
            starts_inside = self.output[axis] * step < before + self.image[axis]
            padding.append((before, after + (-spare % step if starts_inside else 0)))
        return dataclasses.replace(self, padding=tuple(padding))

    def transposed(self) -> "Window":
        """The window from this one's output back to its image. Its taps are in reverse."""
        padding = tuple((k - 1 - before, 0) for k, (before, _) in zip(self.extent, self.padding))
        back = Window(
            self.output, self.size, self.input_dilation, padding, self.dilation, self.stride
        )
        return back.with_output(self.image)

    def in_three_axes(self) -> "Window":
        """The same window on an image that has further axes of size 1 in front."""
        ones, none = (1,) * (3 - len(self.size)), ((0, 0),) * (3 - len(self.size))
        return Window(
            ones + self.image, ones + self.size, ones + self.stride, none + self.padding,
            ones + self.dilation, ones + self.input_dilation,
        )  # fmt: skip

    def reduce(self, operands: Any, start: Any, combine: Any, before: int, after: int) -> Any:
        """`lax.reduce_window`, on arrays with so many other axes `before` and `after` the image."""

        def for_each_axis(setting: Any, neutral: Any = 1) -> tuple[Any, ...]:
            return (*[neutral] * before, *setting, *[neutral] * after)

        return lax.reduce_window(
            operands, start, combine, for_each_axis(self.size), for_each_axis(self.stride),
            for_each_axis(self.padding, (0, 0)), None, for_each_axis(self.dilation),
        )  # fmt: skip


def _dilated(size: Any, dilation: int) -> Any:
    return 0 if isinstance(size, int) and size == 0 else (size - 1) * dilation + 1


def per_axis(op: str, name: str, values: Ints, rank: int, least: int = 1) -> tuple[int, ...]:
    """A setting for each of `rank` axes, given that or one for all."""
    if len(values) not in (1, rank) or any(value < least for value in values):
        raise jd.ArgumentError(
            f"{op}: `{name}` must be one int or one for each of {rank} axes, none of them below "
            f"{least}, not {tuple(values)}"
        )
    return tuple(values) * (rank // len(values))


def sides_of(op: str, padding: Ints, rank: int) -> Sides:
    if len(padding) not in (1, rank, 2 * rank):
        raise jd.ArgumentError(
            f"{op}: `padding` must be one int, one for each of {rank} axes, or one before and one "
            f"after each, not {tuple(padding)}"
        )
    sides = [side for side in padding for _ in range(2 * rank // len(padding))]
    return tuple(zip(sides[::2], sides[1::2]))


def slide(
    op: str, image: Sequence[Any], size: Ints, stride: Ints, padding: Ints | str,
    dilation: Ints = (1,), input_dilation: Ints = (1,), *, ceil_mode: bool = False,
    crops: bool = False,
) -> Window:  # fmt: skip
    """The window that arguments of the operator `op` describe, or an error that says why not.

    `padding` may be "SAME" or "VALID", as in `jax.lax`. It may be negative if `crops`.
    """
    rank = len(image)
    window = Window(
        tuple(image),
        per_axis(op, "kernel_size", size, rank),
        per_axis(op, "stride", stride, rank),
        sides_of(op, (0,) if isinstance(padding, str) else padding, rank),
        per_axis(op, "dilation", dilation, rank),
        per_axis(op, "input_dilation", input_dilation, rank),
    )
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise jd.ArgumentError(f"{op}: `padding` must be ints, 'SAME' or 'VALID': {padding!r}")
        sides = lax.padtype_to_pads(window.padded, window.extent, window.stride, padding.upper())
        window = dataclasses.replace(window, padding=tuple(sides))
    elif not crops and any(side < 0 for side in padding):
        raise jd.ArgumentError(f"{op}: `padding` must not be negative, but is {tuple(padding)}")
    window = window.rounded_up() if ceil_mode else window
    for name, extent, padded in zip(_AXES[-rank:], window.extent, window.padded):
        if isinstance(padded, int) and padded < extent:
            raise jd.ShapeError(
                f"{op}: the window spans {extent} {name}, but the padded image has {padded}; "
                "pad it more, and check where its channels are"
            )
    return window


def check_gradient(op: str, pixels: Sequence[Any], window: Window) -> None:
    """Raises unless a gradient with these `pixels` has one for each position of the window."""
    if tuple(pixels) != window.output:
        raise jd.ShapeError(
            f"{op}: `grad` has {tuple(pixels)} pixels, but the result has {window.output}"
        )
