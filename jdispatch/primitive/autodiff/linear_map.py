"""A primitive for a linear map that is given once for each direction.

An operator's JVP binds it on the tangents. Forward mode then lowers one direction and reverse mode
transposes to the other, so the choice between a JVP rule and a VJP rule waits until it is known.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jdispatch.base import compat
from jdispatch.primitive import avals
from jdispatch.primitive.abstract import stacked_aval
from jdispatch.primitive.batching import leading_map
from jdispatch.primitive.call import Map

Fn = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Takes residuals and the values that it is linear in."""


@dataclasses.dataclass(frozen=True)
class Direction:
    name: str
    run: Fn
    smooth: Fn
    """The same function, in a form that JAX can differentiate by the residuals if any can be."""
    results: tuple[ShapedArray, ...]
    opaque: bool = False
    """Whether JAX can't differentiate `run`."""

    @functools.cached_property
    def jitted(self) -> Fn:
        """`run` as a function of its own, traced and lowered once however many calls there are."""

        def run(residuals: Sequence[Any], values: Sequence[Any]) -> list[Any]:
            return self.run(residuals, values)

        run.__name__ = self.name
        return jax.jit(run)

    def mapped(self, wrap: Callable[[Fn], Fn], results: Sequence[ShapedArray]) -> "Direction":
        return Direction(self.name, wrap(self.run), wrap(self.smooth), tuple(results), self.opaque)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    forward: Direction
    backward: Direction
    residual_count: int

    def __call__(self, residuals: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        operands = (*residuals, *values)
        if not self.forward.opaque:
            return linear_map_p.bind(*operands, map=self)
        return linear_map_p.bind(
            *operands, map=self, jaxpr=_jaxpr(self, *map(jax.typeof, operands))
        )

    @functools.cached_property
    def transposed(self) -> "LinearMap":
        return LinearMap(self.backward, self.forward, self.residual_count)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(operands[: self.residual_count]), list(operands[self.residual_count :])

    def run(self, *operands: Any) -> list[Any]:
        return self.forward.run(*self.split(operands))


def jvp_where_perturbed(
    fn: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp` with `None` for each tangent that is zero or belongs to a non-float value."""
    moving = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: Any) -> list[Any]:
        replaced = dict(zip(moving, values))
        return list(fn(*(replaced.get(index, x) for index, x in enumerate(primals))))

    results, derivatives = jax.jvp(
        of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
    )
    return results, [t if avals.is_inexact(x) else None for x, t in zip(results, derivatives)]


def nonzero(tangents: Sequence[Any]) -> list[Any]:
    """The tangents, with `None` for each symbolic zero."""
    return [
        None if type(t) is ad.Zero or jax.typeof(t).dtype == jax.dtypes.float0 else t
        for t in tangents
    ]


linear_map_p = Primitive("jdispatch_linear_map")
linear_map_p.multiple_results = True


@compat.cache
def _jaxpr(linear: LinearMap, *types: ShapedArray) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda *operands: linear.run(*operands))(*types)


@linear_map_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, map: LinearMap, jaxpr: ClosedJaxpr | None = None) -> Any:
    return list(map.forward.results), compat.observable(jaxpr.effects if jaxpr else ())


def _lower(ctx: Any, *operands: Any, map: LinearMap, jaxpr: ClosedJaxpr | None = None) -> Any:
    with compat.check_vma(bool(avals.varying(ctx.avals_in))):
        run = jaxpr_as_fun(jaxpr) if jaxpr else map.run
        return mlir.lower_fun(lambda *values: run(*values))(ctx, *operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, map: LinearMap, **_: Any) -> list[Any]:
    residuals, values = map.split(operands)
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(operands)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    # An opaque direction stays wrapped, which lets it be differentiated and transposed in turn.
    pull = map.transposed if map.backward.opaque else map.backward.jitted
    pulled = zip(pull(residuals, cotangents), values)
    return [None] * len(residuals) + [ct if ad.is_undefined_primal(x) else None for ct, x in pulled]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], map: LinearMap, **_: Any) -> Any:
    residuals, values = map.split(primals)
    residual_tangents, value_tangents = map.split(tangents)
    terms = []
    if any(t is not None for t in nonzero(value_tangents)):
        terms.append(map(residuals, [ad.instantiate_zeros(t) for t in value_tangents]))
    if any(t is not None for t in nonzero(residual_tangents)):
        _results, term = jvp_where_perturbed(
            lambda *xs: map.forward.smooth(xs, values), residuals, nonzero(residual_tangents)
        )
        terms.append(term)
    return map(residuals, values), [functools.reduce(jax.lax.add, parts) for parts in zip(*terms)]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], map: LinearMap, **_: Any
) -> Any:
    outer, operands = leading_map(axis, operands, dims)
    if any(outer.mapped):
        map = _vmapped(map, outer)
    results = map(*map.split(operands))
    return results, [0 if any(outer.mapped) else None] * len(results)


@compat.cache
def _vmapped(linear: LinearMap, outer: Map) -> LinearMap:
    residual_axes, value_axes = linear.split(outer.axes)

    def push(fn: Fn) -> Fn:
        return lambda residuals, values: outer.vmap(fn, (residual_axes, value_axes))(
            list(residuals), list(values)
        )

    def pull(fn: Fn) -> Fn:
        def run(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            pulled = outer.vmap(fn, (residual_axes, 0))(list(residuals), list(cotangents))
            return [x.sum(0) if axis is None else x for x, axis in zip(pulled, value_axes)]

        return run

    outputs = [stacked_aval(outer, aval) for aval in linear.forward.results]
    inputs = [
        aval if axis is None else stacked_aval(outer, aval)
        for aval, axis in zip(linear.backward.results, value_axes)
    ]
    forward, backward = linear.forward.mapped(push, outputs), linear.backward.mapped(pull, inputs)
    return LinearMap(forward, backward, linear.residual_count)


linear_map_p.def_impl(functools.partial(compat.apply_primitive, linear_map_p))
mlir.register_lowering(linear_map_p, _lower)
ad.primitive_transposes[linear_map_p] = _transpose
ad.primitive_jvps[linear_map_p] = _jvp
batching.fancy_primitive_batchers[linear_map_p] = _batch
compat.lower_with_devices(linear_map_p)
compat.print_as(
    linear_map_p, lambda eqn: (eqn.params["map"].forward.name, [*eqn.params.keys() & {"jaxpr"}])
)
