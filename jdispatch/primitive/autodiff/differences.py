"""An operator's derivative by central differences, with all its perturbed calls mapped together.

A `Batched` operator's rows are independent, so one call perturbs the same element of every row.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import DerivativeError
from jdispatch.primitive import avals
from jdispatch.primitive.autodiff.rules import Derivative
from jdispatch.primitive.sharding.varying import inline
from jdispatch.registry.table import Rule
from jdispatch.schema import message

_MOST_ELEMENTS = 1 << 24
"""Of the perturbed operands and results that are in memory at once."""


class Differences:
    """`push` and `pull` take the operands first in their point."""

    def __init__(self, derivative: Derivative) -> None:
        self._derivative, batch = derivative, derivative.inferred.batch
        if any(jnp.iscomplexobj(aval) for aval in derivative.input_types):
            text = "finite differences take no complex argument; use `register_jvp`"
            raise DerivativeError(message(derivative.table.schema, text))
        # A result that is a sum over the rows would mix up their perturbations.
        batch = None if batch is None or batch.summed else batch
        self._batch = batch.shape if batch else ()
        self._ranks = [(batch.ranks[i] or 0) if batch else 0 for i in derivative.moving]
        self._cores = [x.shape[rank:] for x, rank in zip(derivative.input_types, self._ranks)]

    def push(self, point: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """Two evaluations for each moving operand, along its tangent."""
        return self._inline(self._push, point, tangents, self._derivative.output_types)

    def pull(self, point: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Two evaluations for each element of a row of each moving operand."""
        return self._inline(self._pull, point, cotangents, self._derivative.input_types)

    def _inline(
        self, fn: Callable[..., Any], point: Sequence[Any], values: Sequence[Any], types: Any
    ) -> list[Any]:
        with self._derivative.call.settings.reopened(), jax.numpy_rank_promotion("allow"):
            found = inline(fn, list(point[: len(self._derivative.operands)]), list(values))
            return [avals.conform(x.astype(aval.dtype), aval) for x, aval in zip(found, types)]

    def _push(self, operands: list[Any], tangents: list[Any]) -> list[Any]:
        # In each row, the element that moves fastest for its size takes its whole step.
        speeds = [
            jax.lax.stop_gradient(abs(_wide(t)) / step).max(range(rank, t.ndim), initial=0)
            for t, step, rank in zip(tangents, self._steps(operands), self._ranks)
        ]
        speeds = [jnp.where(speed > 0, speed, 1) for speed in speeds]
        moves = [_wide(t) / _padded(speed, t.ndim) for t, speed in zip(tangents, speeds)]

        def along(turn: jax.Array) -> list[Any]:
            return self._rise(operands, [jnp.where(turn == i, m, 0) for i, m in enumerate(moves)])

        rises = jax.vmap(along)(jnp.arange(len(moves)))
        speeds = [jnp.broadcast_to(speed, self._batch) for speed in speeds]
        return [
            sum(part * _padded(speed, part.ndim) for part, speed in zip(rise, speeds))
            for rise in rises
        ]

    def _pull(self, operands: list[Any], cotangents: list[Any]) -> list[Any]:
        steps, rank = self._steps(operands), len(self._batch)
        starts = [0, *itertools.accumulate(map(math.prod, self._cores))]
        places = [
            jnp.arange(*span).reshape(core)
            for span, core in zip(itertools.pairwise(starts), self._cores)
        ]

        def along(turn: jax.Array) -> jax.Array:
            moves = [jnp.where(place == turn, step, 0) for place, step in zip(places, steps)]
            terms = (r * _wide(c) for r, c in zip(self._rise(operands, moves), cotangents))
            return sum(term.real.sum(range(rank, term.ndim)) for term in terms)  # type: ignore[return-value]

        derivative, turns = self._derivative, jnp.arange(starts[-1])
        size = 2 * sum(aval.size for aval in (*derivative.input_types, *derivative.output_types))
        if size * starts[-1] <= _MOST_ELEMENTS:
            rises = jax.vmap(along, out_axes=-1)(turns)
        else:
            rises = jax.lax.map(along, turns, batch_size=max(1, _MOST_ELEMENTS // size))
            rises = jnp.moveaxis(rises, 0, -1)
        return [
            _summed_to(rises[..., slice(*span)].reshape((*self._batch, *core)), step.shape) / step
            for span, core, step in zip(itertools.pairwise(starts), self._cores, steps)
        ]

    def _rise(self, operands: list[Any], moves: Sequence[Any]) -> list[Any]:
        """Half the difference between the results a move ahead and a move behind."""
        derivative = self._derivative
        moved = dict(zip(derivative.moving, moves))

        def results(sign: jax.Array) -> list[Any]:
            given = [
                (_wide(x) + sign.astype(moved[i].dtype) * moved[i]).astype(x.dtype)
                if i in moved
                else x
                for i, x in enumerate(operands)
            ]
            found = derivative.call.bind(*given)
            return [_wide(found[index]) for index in derivative.outputs]

        return [(x[0] - x[1]) / 2 for x in jax.vmap(results)(jnp.array([1, -1]))]

    def _steps(self, operands: list[Any]) -> list[Any]:
        derivative = self._derivative
        values = [_wide(jax.lax.stop_gradient(operands[index])) for index in derivative.moving]
        if fixed := derivative.table.rules[Rule.DIFFERENCES]:
            return [jnp.full_like(x, fixed) for x in values]
        coarsest = max(float(jnp.finfo(aval.dtype).eps) for aval in derivative.output_types)
        return [
            _step(x, max(coarsest, float(jnp.finfo(aval.dtype).eps)))
            for x, aval in zip(values, derivative.input_types)
        ]


def _step(x: jax.Array, eps: float) -> jax.Array:
    """The step at which the errors of rounding and of curvature are about equal.

    Near zero, a function may vary on the scale of `x`, as `log` does, or on that of 1, as `exp`
    does. The power 2/3 is equally good for both. An `x` that is lost beside 1 counts as zero.
    """
    # A float's bits are close to its logarithm, and far quicker to get.
    unit, integer = 1 << jnp.finfo(x.dtype).nmant, np.dtype(f"i{x.dtype.itemsize}")
    one = np.ones((), x.dtype).view(integer)
    log = jax.lax.bitcast_convert_type(jnp.where(abs(x) > 8 * eps, abs(x), 1), integer) - one
    log = jnp.where(log >= 0, log, (log >> 8) * 171)  # Two thirds.
    # With a power of two, adding the step rounds nothing.
    bits = (log + integer.type(one + round(math.log2(eps) / 3 * unit))) & integer.type(-unit)
    return jax.lax.bitcast_convert_type(bits, x.dtype)


def _wide(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _padded(x: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(x, range(x.ndim, rank))


def _summed_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting from `shape`."""
    x = x.sum(range(x.ndim - len(shape)))
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
