"""Fuses a matrix product or a convolution with what follows it.

What follows has no fixed form, so these are routes that walk on from the product, for as long as
each value has one reader: sums and products with a value for each channel, a residual, one
activation, and more such sums and products.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdispatch as jd

from ..convolution.routes import was_channels_last
from .definition import fused_conv2d, fused_linear

_ARITHMETIC = ("add", "add_any", "sub", "mul", "div")
_ELEMENTWISE = (*_ARITHMETIC, "select_n", "convert_element_type")
_UNBOUNDED = -math.inf, math.inf
_LEAST_WORK = 1 << 16
"""No kernel takes a product of fewer multiplications, and programs have many of those."""
Bounds = tuple[float, float]
Move = tuple[Callable[[Array], Array], Callable[[Array], Array]]
"""A transpose or a reshape, and its inverse."""


@dataclasses.dataclass(frozen=True)
class _Step:
    """Arithmetic with a value for each channel."""

    name: str
    operand: Any
    axis: int = 0
    """That of the operand's channels."""
    is_left: bool = False
    """Whether the operand comes first."""

    def applied(self, gain: Any, shift: Any, operand: Any) -> tuple[Any, Any]:
        """The map `y * gain + shift` followed by this step. A shift of `None` is 0."""
        if self.name in ("mul", "div"):
            scale = (lambda x: x * operand) if self.name == "mul" else (lambda x: x / operand)
            return scale(gain), None if shift is None else scale(shift)
        if self.name == "sub" and self.is_left:
            return -gain, operand if shift is None else operand - shift
        operand = -operand if self.name == "sub" else operand
        return gain, operand if shift is None else shift + operand

    def vector(self, channels: int) -> Any:
        if isinstance(self.operand, float):
            return self.operand
        array = self.operand.array
        sizes = [size if axis == self.axis else 1 for axis, size in enumerate(array.shape)]
        values = lax.slice(array, [0] * array.ndim, sizes).ravel()
        return jnp.tile(values, channels // values.size) if 1 < values.size < channels else values


@dataclasses.dataclass(frozen=True)
class _Chain:
    """What has been taken in so far, which ends in `value`."""

    value: Any
    axis: int
    """That of the channels in `value`."""
    moves: tuple[Move, ...] = ()
    before: tuple[_Step, ...] = ()
    residual: tuple[Any, int] | None = None
    """The value, and how many of the moves come before it."""
    clip: Bounds = _UNBOUNDED
    gated: bool = False
    after: tuple[_Step, ...] = ()
    splits: bool = False
    """Whether a reshape may split the channels, as in a pixel shuffle; `axis` is the last part."""
    takes_residual: bool = True

    @property
    def is_activated(self) -> bool:
        return self.clip != _UNBOUNDED or self.gated

    @property
    def length(self) -> int:
        return len(self.before + self.after) + bool(self.residual) + self.is_activated

    def longest(self) -> "_Chain":
        chain = best = self
        while longer := chain._next():
            chain = longer
            if chain.length > best.length or chain.clip != best.clip or chain.gated != best.gated:
                best = chain
        return best

    def _next(self) -> "_Chain | None":
        if not self.after and not self.gated:
            if found := _clipped(self.value):
                (low, high), value = found
                bounds = max(low, self.clip[0]), min(high, self.clip[1])
                is_open = bounds[0] <= bounds[1]
                return dataclasses.replace(self, value=value, clip=bounds) if is_open else None
            if gate := _gated(self.value):
                after = (_Step("mul", gate[0]),)
                return dataclasses.replace(self, value=gate[1], gated=True, after=after)
        site = self.value.sole_reader
        if site is None or len(site.results) != 1 or site.results[0].dtype != self.value.dtype:
            return None
        following = dataclasses.replace(self, value=site.results[0])
        if site.primitive in ("copy", "convert_element_type", "stop_gradient"):
            return following
        if site.primitive in _ARITHMETIC:
            return following._with_arithmetic(site, self.value)
        return following._moved(site, self.value.shape)

    def _with_arithmetic(self, site: Any, old: Any) -> "_Chain | None":
        is_left = site.operands[1] is old
        other = site.operands[not is_left]
        if other is old or old.shape != self.value.shape or (is_left and site.primitive == "div"):
            return None
        if _varying_axes(other) <= {self.axis}:
            step = _Step(site.primitive, other, self.axis, is_left)
            if self.residual or self.is_activated:
                return dataclasses.replace(self, after=(*self.after, step))
            return dataclasses.replace(self, before=(*self.before, step))
        is_sum = site.primitive.startswith("add") and other.shape == old.shape
        if is_sum and self.takes_residual and not self.residual and not self.is_activated:
            return dataclasses.replace(self, residual=(other, len(self.moves)))
        return None

    def _moved(self, site: Any, old: Sequence[int]) -> "_Chain | None":
        new = self.value.shape
        if site.primitive == "transpose":
            order = list(site.params["permutation"])
            move = lambda x: x.transpose(order), lambda x: x.transpose(np.argsort(order).tolist())
            return dataclasses.replace(self, axis=order.index(self.axis), moves=(*self.moves, move))
        if site.primitive not in ("reshape", "squeeze", "broadcast_in_dim"):
            return None
        is_reordered = site.primitive == "reshape" and site.params["dimensions"]
        kept = list(site.params.get("broadcast_dimensions", ()))
        if is_reordered or kept != sorted(kept) or math.prod(old) != math.prod(new):
            return None
        channels, inner = old[self.axis], math.prod(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            fits = size == channels or (self.splits and size > 1 and channels % size == 0)
            if fits and math.prod(new[axis + 1 :]) == inner:
                move = lambda x: x.reshape(new), lambda x: x.reshape(old)
                return dataclasses.replace(self, axis=axis, moves=(*self.moves, move))
        return None

    def run(self, head: Any, axis: int, fused: Callable[..., Array]) -> dict[Any, Array]:
        """Calls `fused(affine, residual)`, which gives `head` with its channels, `axis`, last."""
        channels = head.shape[axis]
        rows = [*_folded(self.before, channels), *_folded(self.after, channels)]
        affine = jnp.stack([jnp.broadcast_to(row, channels) for row in rows])
        residual = None
        if self.residual:
            residual = self.residual[0].array
            for _, undo in reversed(self.moves[: self.residual[1]]):
                residual = undo(residual)
            residual = jnp.moveaxis(residual, axis, -1)
        result = jnp.moveaxis(fused(affine, residual), -1, axis)
        for move, _ in self.moves:
            result = move(result)
        return {self.value: result.astype(self.value.dtype)}


Start = Callable[..., _Chain]


def _folded(steps: Sequence[_Step], channels: int) -> tuple[Any, Any]:
    gain, shift = np.float32(1), None
    for step in steps:
        gain, shift = step.applied(gain, shift, step.vector(channels))
    return gain, np.float32(0) if shift is None else shift


def _varying_axes(value: Any, depth: int = 6) -> set[int]:
    """Those along which it may vary, judged by the last few steps that made it."""
    site = value.producer if depth else None
    if site is None or site.primitive not in ("broadcast_in_dim", "transpose", *_ELEMENTWISE):
        return {axis for axis, size in enumerate(value.shape) if size != 1}
    axes = set[int]().union(*(_varying_axes(operand, depth - 1) for operand in site.operands))
    if site.primitive == "broadcast_in_dim":
        return {site.params["broadcast_dimensions"][axis] for axis in axes}
    if site.primitive == "transpose":
        return {list(site.params["permutation"]).index(axis) for axis in axes}
    return axes


def _number_beside(site: Any, value: Any) -> float | None:
    """The other operand of `site`, if it is a known number and leaves the shape as it is."""
    number = site.operands[site.operands[0] is value].number
    is_plain = number is not None and number == number and site.results[0].shape == value.shape
    return float(number) if is_plain else None


def _clipped(value: Any) -> tuple[Bounds, Any] | None:
    """The bounds and the result, if all that is done with `value` is to clip it."""
    readers = {site.primitive: site for site in value.readers}
    if value.escapes or len(readers) != len(value.readers):
        return None
    if readers.keys() in ({"max"}, {"min"}):
        (site,) = readers.values()
        if (bound := _number_beside(site, value)) is None:
            return None
        return (bound, math.inf) if "max" in readers else (-math.inf, bound), site.results[0]
    # `where(x <= low, low, x)`, which has the slope 0 at the bound.
    select = readers.pop("select_n", None)
    if select is None or len(select.operands) != 3 or len(readers) != 1:
        return None
    (test,), (which, kept, replacement) = readers.values(), select.operands
    if test.primitive not in ("le", "lt", "ge", "gt") or test.results[0].sole_reader is not select:
        return None
    bound = _number_beside(test, value)
    is_clip = which is test.results[0] and kept is value and test.operands[0] is value
    if not is_clip or bound is None or bound != replacement.number:
        return None
    return (bound, math.inf) if test.primitive[0] == "l" else (-math.inf, bound), select.results[0]


def _gated(value: Any) -> tuple[float, Any] | None:
    """A factor and the result, if all that is done with `value` is that factor times hardswish."""
    if value.escapes or len(value.readers) != 2 or value.readers[1].primitive != "mul":
        return None
    site, product = value.readers
    gain, shift, bounds, gate = 1.0, 0.0, _UNBOUNDED, value
    while site is not product:
        if gate is not value and (found := _clipped(gate)):
            bounds, gate = (max(bounds[0], found[0][0]), min(bounds[1], found[0][1])), found[1]
        elif site and site.primitive in ("add", "mul", "div"):
            number = _number_beside(site, gate)
            if not number or number < 0 or (site.primitive == "div" and site.operands[1] is gate):
                return None
            step = _Step(site.primitive, number)
            bounds = tuple(step.applied(1.0, bound, number)[1] for bound in bounds)
            (gain, shift), gate = step.applied(gain, shift, number), site.results[0]
        else:
            return None
        site = gate.sole_reader
    factor = bounds[1]
    is_hardswish = bounds[0] == 0 < factor < math.inf and np.allclose(
        [gain / factor, shift / factor], [1 / 6, 0.5], 1e-6, 0
    )
    return (factor, product.results[0]) if is_hardswish else None


def _is_plain(precision: Any) -> bool:
    """A CPU multiplies in full precision whatever is asked, unless that is an algorithm."""
    return precision is None or isinstance(precision, tuple)


def _without_transpose(matrix: Any, contracted: int) -> tuple[Any, int]:
    site = matrix.producer
    if site and site.primitive == "transpose":
        return _without_transpose(site.operands[0], site.params["permutation"][contracted])
    return matrix, contracted


def _product(start: Start, site: Any, dimension_numbers: Any, precision: Any, **_: Any) -> Any:
    (contracted, batched), (head,) = dimension_numbers, site.results
    dtypes = {value.dtype.name for value in (*site.operands, head)}
    if batched[0] or len(contracted[0]) != 1 or not dtypes <= {"float32", "bfloat16"}:
        return NotImplemented
    if not _is_plain(precision) or not all(isinstance(n, int) and n for n in head.shape):
        return NotImplemented
    if math.prod(head.shape) * site.operands[0].shape[contracted[0][0]] < _LEAST_WORK:
        return NotImplemented
    # The weight is on the right, or on the left as in Equinox, whose result is then transposed.
    for side, axis in ((1, head.ndim - 1), (0, 0)):
        x, weight = site.operands[1 - side], site.operands[side]
        if weight.ndim != 2 or contracted[1 - side][0] != x.ndim - 1 or not x.shape[-1]:
            continue
        if side == 1 and x.ndim == 2 and _is_turned(head):
            continue
        chain = start(head, axis).longest() if head.dtype == np.float32 else start(head, axis)
        stored, inner = _without_transpose(weight, contracted[side][0])
        # XLA is slower with a large weight in bfloat16, or in the layout that PyTorch gives it.
        is_slow = "bfloat16" in dtypes or (side == inner == 1 and min(weight.shape) >= 256)
        if chain.axis == chain.value.ndim - 1 and (is_slow or _gains(x, chain)):
            return chain.run(head, axis, _linear(x, stored, inner == 1, chain))
        # XLA turns the product of two matrices around by itself, but here it would transpose.
        if side == 0 and x.ndim > 2 and _is_turned(head):
            numbers = contracted[::-1], batched
            turned = lax.dot_general(x.array, weight.array, numbers, precision, head.dtype)
            return jnp.moveaxis(turned, -1, 0)
    return NotImplemented


def _is_turned(value: Any) -> bool:
    """Whether its first axis is moved to the end before anything else is done with it."""
    axis = 0
    while (site := value.sole_reader) and site.primitive == "transpose":
        axis, value = list(site.params["permutation"]).index(axis), site.results[0]
    return bool(axis == value.ndim - 1)


def _gains(x: Any, chain: _Chain) -> bool:
    """XLA is as fast at a float32 product of many rows, with or without a bias."""
    has_few_rows = math.prod(x.shape[:-1]) <= 128 and x.shape[-1] >= 64
    return has_few_rows or chain.is_activated or bool(chain.residual)


def _linear(x: Any, weight: Any, transposed: bool, chain: _Chain) -> Callable[..., Array]:
    return lambda affine, residual: fused_linear(
        x.array, weight.array, affine, residual, transposed, chain.clip, chain.gated
    )


def _convolution(
    start: Start, site: Any, window_strides: Any, padding: Any, lhs_dilation: Any,
    rhs_dilation: Any, dimension_numbers: Any, feature_group_count: int, batch_group_count: int,
    precision: Any, **_: Any,
) -> Any:  # fmt: skip
    (images, filters, results), (head,), (lhs, rhs) = dimension_numbers, site.results, site.operands
    edges = [int(edge) for pair in padding for edge in pair]
    if lhs.ndim != 4 or {lhs.dtype, rhs.dtype, head.dtype} != {np.dtype("float32")}:
        return NotImplemented
    if (images[0], results[0], batch_group_count, *lhs_dilation) != (0, 0, 1, 1, 1):
        return NotImplemented
    if min(edges) < 0 or results[2] > results[3] or not _is_plain(precision):
        return NotImplemented
    chain = start(head, results[1], splits=True).longest()
    # A bias alone does not repay two transposes.
    least = 1 if results[1] == 3 else 0 if was_channels_last(site, images[1]) else 2
    if not math.prod(lhs.shape + head.shape) or chain.length < least:
        return NotImplemented

    def fused(affine: Array, residual: Any) -> Array:
        x = lhs.array.transpose(0, *images[2:], images[1])
        filters_first, activation = filters[0] < min(filters[1:]), (chain.clip, chain.gated)
        weight = rhs.array.transpose(filters if filters_first else (*filters[2:], *filters[1::-1]))
        geometry = window_strides, edges, rhs_dilation, feature_group_count
        return fused_conv2d(x, weight, affine, *geometry, *activation, residual, filters_first)

    return chain.run(head, results[1], fused)


def _fuse(start: Start, site: Any) -> Any:
    fuse = _product if site.primitive == "dot_general" else _convolution
    return fuse(start, site, **site.params)


def _without_residual(*_: Array, site: Any, **__: Any) -> Any:
    """Of two products that are added, the first has taken the sum, and the second comes here."""
    return _fuse(functools.partial(_Chain, takes_residual=False), site)


def _with_residual(*_: Array, site: Any, **__: Any) -> Any:
    return _fuse(_Chain, site)


for _primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
    jd.route(_primitive, platform="cpu")(_without_residual)
    jd.route(_primitive, platform="cpu")(_with_residual)
