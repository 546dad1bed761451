"""`nn::conv3d`, which every convolution of `nn` comes down to, and its weight gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from ...windows import Ints, check_gradient, slide
from ..shared.rows import FLOATS, have_one_dtype, host_kernel, widened
from . import choices, traced
from .choices import is_repeated, suits_filter_tasks, suits_tiles, suits_winograd
from .traced import Convolution, by_shifts, by_xla, filters_last

_SETTINGS = (
    "int[3] stride, int[6] padding, int[3] dilation, int[3] input_dilation, int groups,"
    " bool channels_first"
)


@jd.op(
    "nn::conv3d(Float<*b _ _ _ _> input, Float<_ _ _ _ _> weight, Float<_>? bias,"
    f" {_SETTINGS}, bool filters_first) -> Float<*b _ _ _ _>",
    traits=[jd.traits.Batched],
)
def conv3d(input: Array, weight: Array, bias: Array | None, *settings: Any) -> Array:
    """`conv` in three dimensions, with every setting spelled out. It has the kernels and rules.

    `padding` is the amount before and after each axis. `weight` is (filters, channels of a group,
    *window) if `filters_first`, and (*window, channels of a group, filters) if not.
    """
    return _traced(by_xla, input, weight, bias, *settings)


@jd.op(
    "nn::conv3d_weight_backward(Float<*b _ _ _ _> grad, Float<*b _ _ _ _> input,"
    f" int[3] kernel_size, {_SETTINGS}) -> Float<_ _ _ _ _> dweight",
    traits=[jd.traits.Batched(summed=("dweight",))],
)
def weight_backward(grad: Array, input: Array, *settings: Any) -> Array:
    """The gradient of `conv3d`'s weight, with the filters last, given that of its result.

    The gradient of the input needs no operator of its own: it is another `conv3d`.
    """
    return traced.weight_gradient(by_xla, grad, input, _summed(grad, input, *settings))


def _split(images: Any, channels_first: bool) -> tuple[Any, tuple[Any, ...]]:
    """The number of channels, and the size of an image."""
    shape = images.shape[-4:]
    return (shape[0], shape[1:]) if channels_first else (shape[3], shape[:3])


def _describe(
    op: str, input: Any, size: Ints, filters: Any, stride: Ints, padding: Ints, dilation: Ints,
    input_dilation: Ints, groups: int, channels_first: bool, filters_first: bool = False,
) -> Convolution:  # fmt: skip
    """The kernels check no index, so this must refuse all that would lead them astray."""
    if (*map(len, (size, stride, dilation, input_dilation)), len(padding)) != (3, 3, 3, 3, 6):
        raise jd.ArgumentError(f"{op}: `padding` must be six ints, and the other settings three")
    channels, image = _split(input, channels_first)
    if groups < 1 or channels % groups or filters % groups:
        raise jd.ShapeError(
            f"{op}: {channels} channels and {filters} filters do not fall into {groups} groups"
        )
    window = slide(op, image, size, stride, padding, dilation, input_dilation, crops=True)
    return Convolution(
        window, input.shape[:-4], channels, filters, groups, channels_first, filters_first
    )


def _convolved(input: Any, weight: Any, bias: Any, *settings: Any) -> Convolution:
    *size, depth, filters = weight.shape
    if settings[-1]:
        filters, depth, *size = weight.shape
    c = _describe("nn::conv3d", input, size, filters, *settings)
    if depth != c.depth:
        raise jd.ShapeError(
            f"nn::conv3d: a filter of `weight` reads {depth} channels, but `input` has "
            f"{c.channels} in {c.groups} groups; check where the channels of each are"
        )
    if bias is not None and bias.shape != (filters,):
        raise jd.ShapeError(f"nn::conv3d: `bias` has {bias.size} values for {filters} filters")
    return c


def _summed(grad: Any, input: Any, size: Ints, *settings: Any) -> Convolution:
    filters, pixels = _split(grad, settings[-1])
    c = _describe("nn::conv3d_weight_backward", input, size, filters, *settings)
    check_gradient("nn::conv3d_weight_backward", pixels, c.window)
    return c


@conv3d.register_shape_rule
def _result_type(input: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    dtype = jnp.result_type(input, weight, *jax.tree.leaves(bias))
    return jax.ShapeDtypeStruct(_convolved(input, weight, bias, *settings).shape, dtype)


@weight_backward.register_shape_rule
def _(grad: Any, input: Any, *settings: Any) -> Any:
    c = _summed(grad, input, *settings)
    return jax.ShapeDtypeStruct((*c.window.size, c.depth, c.filters), jnp.result_type(grad, input))


def _traced(
    convolve: traced.Convolve, input: Array, weight: Array, bias: Any, *settings: Any
) -> Array:
    c, dtype = (
        _convolved(input, weight, bias, *settings),
        _result_type(input, weight, bias, *settings).dtype,
    )
    result = convolve(input.astype(dtype), weight.astype(dtype), c)
    if bias is not None:
        result += c.along_filters(bias.astype(result.dtype))
    return result.astype(dtype)


def _needs_rearranging(c: Convolution, *arrays: Any) -> bool:
    if not suits_tiles(dataclasses.replace(c, channels_first=False)):
        return False
    is_plain = have_one_dtype(*arrays) and arrays[0].dtype.name in FLOATS
    return not is_plain or is_repeated(c) or not suits_tiles(c)


def _rearranged(c: Convolution, dtype: Any, *images: Array) -> tuple[Any, ...]:
    """The convolution that the CPU kernels take instead, and its `images`, the input last."""
    arrays = [widened(x.astype(dtype)) for x in images]
    if is_repeated(c):
        axis = -4 if c.channels_first else -1
        arrays[-1] = jnp.repeat(arrays[-1], c.filters // c.groups, axis)
        c = dataclasses.replace(c, channels=c.filters, groups=c.filters)
    if c.channels_first and not suits_tiles(c):
        arrays = [jnp.moveaxis(x, -4, -1) for x in arrays]
        c = dataclasses.replace(c, channels_first=False)
    return c, *arrays


def _rearranged_forward(input: Array, weight: Array, bias: Any, *settings: Any) -> Array:
    given, dtype = (
        _convolved(input, weight, bias, *settings),
        _result_type(input, weight, bias, *settings).dtype,
    )
    c, input = _rearranged(given, dtype, input)
    weight, bias = jax.tree.map(lambda x: x.astype(input.dtype), (weight, bias))
    result = conv3d(input, weight, bias, *c.settings, c.filters_first).astype(dtype)
    return result if c.channels_first == given.channels_first else jnp.moveaxis(result, -1, -4)


def _rearranged_backward(grad: Array, input: Array, *settings: Any) -> Array:
    dtype = jnp.result_type(grad, input)
    c, grad, input = _rearranged(_summed(grad, input, *settings), dtype, grad, input)
    return weight_backward(grad, input, c.window.size, *c.settings).astype(dtype)


def _exchanged_backward(grad: Array, input: Array, *settings: Any) -> Array:
    """The weight gradient of the transposed convolution, whose lanes are this one's channels."""
    c = _summed(grad, input, *settings)
    dweight = weight_backward(input, grad, c.window.size, *c.transposed().settings)
    return lax.rev(dweight.swapaxes(3, 4), (0, 1, 2))


def _register(op: Any, describe: Callable[..., Convolution], kernels: dict[str, Any]) -> None:
    """`kernels` has a condition and a kernel for each name. Later ones are preferred."""
    for name, (when, kernel) in kernels.items():

        def takes(*arguments: Any, when: Any = when) -> bool:
            arrays = [x for x in arguments if hasattr(x, "dtype")]
            return bool(when(describe(*arguments), *arrays))

        op.register_kernel("cpu", name=name, when=takes)(kernel)
    op.register_interface(jd.interfaces.Cost, lambda *arguments: 2 * describe(*arguments).products)


def _suits_shifts(c: Convolution, *arrays: Any) -> bool:
    return bool(c.depth == 1 and c.pixels * c.filters > 0)


def _suits_host(c: Convolution, *arrays: Any) -> bool:
    return have_one_dtype(*arrays) and suits_tiles(c) and not is_repeated(c)


def _if_also(*conditions: Callable[[Convolution], bool]) -> Callable[..., bool]:
    return lambda c, *arrays: _suits_host(c, *arrays) and all(holds(c) for holds in conditions)


def _forward_kernel(name: str, dtypes: tuple[str, ...] = ("float32",)) -> Any:
    def constants(*arguments: Any) -> tuple[str]:
        return (choices.method_of(name, _convolved(*arguments)),)

    def tasks(*arguments: Any) -> int:
        return choices.forward_tasks(name, _convolved(*arguments))

    return host_kernel(
        "convolution.cpu:conv3d", tasks, dtypes, specialize=constants, flat_batch=True
    )


def _backward_kernel(by_pixels: bool, is_winograd: bool) -> Any:
    def constants(*arguments: Any) -> tuple[bool, ...]:
        return (by_pixels,) if is_winograd else (_summed(*arguments).is_lanewise, by_pixels)

    def tasks(*arguments: Any) -> int:
        c = _summed(*arguments)
        return choices.pixel_tasks(c) if by_pixels else choices.filter_tasks(c, is_winograd)

    return jd.numba_kernel(
        f"{__package__}.cpu{'_winograd' * is_winograd}_weights:weight_gradient", tasks=tasks,
        specialize=constants, copies=by_pixels, flat_batch=True, boundscheck=False,
        dtypes=("float32",) if is_winograd else FLOATS, zeroed=not is_winograd,
    )  # fmt: skip


# XLA's CPU convolution takes groups one at a time, and inside a loop it has no fast path at all.
_register(conv3d, _convolved, {
    "shifted": (_suits_shifts, functools.partial(_traced, by_shifts)),
    "rearranged": (_needs_rearranging, _rearranged_forward),
    "tiles": (_suits_host, _forward_kernel("tiles", FLOATS)),
    "strips": (_if_also(choices.suits_strips), _forward_kernel("strips")),
    "planes": (_if_also(choices.suits_planes), _forward_kernel("planes")),
    "winograd": (_if_also(suits_winograd), _forward_kernel("winograd")),
})  # fmt: skip
_register(weight_backward, _summed, {
    "shifted": (
        _suits_shifts,
        lambda grad, input, *rest: traced.weight_gradient(
            by_shifts, grad, input, _summed(grad, input, *rest)
        ),
    ),
    "rearranged": (_needs_rearranging, _rearranged_backward),
    "by_pixels": (_suits_host, _backward_kernel(True, False)),
    "by_filters": (_if_also(suits_filter_tasks), _backward_kernel(False, False)),
    "exchanged": (_if_also(choices.has_few_filters), _exchanged_backward),
    "winograd_by_pixels": (_if_also(suits_winograd), _backward_kernel(True, True)),
    "winograd_by_filters": (
        _if_also(suits_winograd, suits_filter_tasks), _backward_kernel(False, True)
    ),
})  # fmt: skip
conv3d.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)


def input_gradient(grad: Array, weight: Array, c: Convolution, bias: Array | None = None) -> Array:
    """The transposed convolution, from the result of `c` to its input."""
    back = c.transposed()
    if 0 in c.window.image:
        return jnp.zeros_like(grad, jnp.result_type(grad, weight), back.shape)
    size, inner = c.window.size, c.filters // c.groups
    weight = filters_last(weight, c.filters_first).reshape(*size, c.depth, c.groups, inner)
    weight = lax.rev(weight.transpose(0, 1, 2, 5, 4, 3), (0, 1, 2))
    return conv3d(grad, weight.reshape(*size, inner, c.channels), bias, *back.settings, False)


@conv3d.register_vjp
def _(
    grad: Array, output: Array, input: Array, weight: Array, bias: Any, *settings: Any,
    needs_grad: Sequence[bool],
) -> tuple[Array | None, ...]:  # fmt: skip
    c = _convolved(input, weight, bias, *settings)
    dinput = dweight = dbias = None
    if needs_grad[0]:
        dinput = input_gradient(grad, weight, c).astype(input.dtype)
    if needs_grad[1]:
        dweight = weight_backward(grad, input, c.window.size, *c.settings).astype(weight.dtype)
        dweight = dweight.transpose(4, 3, 0, 1, 2) if c.filters_first else dweight
    if bias is not None:
        kept = grad.ndim - (4 if c.channels_first else 1)
        dbias = widened(grad).sum([a for a in range(grad.ndim) if a != kept]).astype(bias.dtype)
    return dinput, dweight, dbias


@conv3d.register_jvp
def _(
    tangents: Any, output: Array, input: Array, weight: Array, bias: Any, *settings: Any,
    needs_grad: Sequence[bool],
) -> Array:  # fmt: skip
    dinput, dweight, dbias = tangents
    terms = [conv3d(dinput, weight, None, *settings)] if needs_grad[0] else []
    terms += [conv3d(input, dweight, None, *settings)] if needs_grad[1] else []
    if bias is not None and needs_grad[2]:
        shift = _convolved(input, weight, bias, *settings).along_filters(dbias)
        terms.append(jnp.broadcast_to(shift, output.shape))
    return functools.reduce(jnp.add, (term.astype(output.dtype) for term in terms))


@weight_backward.register_vjp
def _(
    weight: Array, output: Array, grad: Array, input: Array, *settings: Any
) -> tuple[Array, Array]:
    c = _summed(grad, input, *settings)
    dgrad = conv3d(input, weight, None, *c.settings, False)
    return dgrad.astype(grad.dtype), input_gradient(grad, weight, c).astype(input.dtype)


@weight_backward.register_jvp
def _(tangents: Any, output: Array, grad: Array, input: Array, *settings: Any) -> Array:
    return weight_backward(tangents[0], input, *settings) + weight_backward(
        grad, tangents[1], *settings
    )
