"""The Mosaic GPU kernel of `linear_recurrence`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ..shared.gpu import THREADS, launch, padded
from .definition import State, step

Array = jax.Array
# Steps whose loads are all in flight before the first is used.
_UNROLLED = 32


def recurrence(a: Array, b: Array) -> Array:
    """A thread for each column, where XLA would launch kernels for each step."""
    *batch, n, c = a.shape
    if c % THREADS == 0:
        return _down_matrices(a.reshape(-1, n, c), b.reshape(-1, n, c)).reshape(a.shape)
    # Side by side, the matrices share their blocks of threads, and are padded only once.
    h = _down_matrices(*(jnp.moveaxis(x, -2, 0).reshape(1, n, -1) for x in (a, b)))
    return jnp.moveaxis(h.reshape(n, *batch, c), 0, -2)


def _down_matrices(a: Array, b: Array) -> Array:
    matrices, n, c = a.shape
    # Columns too few to fill a block get a block each, so padding never doubles the width.
    width = THREADS if c >= THREADS else 1
    turns = pl.cdiv(n, _UNROLLED)
    unrolled = pl.cdiv(n, turns)
    a, b = (padded(x, (1, turns * unrolled, width)) for x in (a, b))

    def columns(strip: Any) -> Any:
        return strip if width == 1 else pl.ds(strip * width, width)

    def body(
        matrix: Array, strip: Array, a_ref: Any, b_ref: Any, zeros_ref: Any, h_ref: Any
    ) -> None:
        def steps(turn: Array, state: State) -> State:
            lines = [(matrix, turn * unrolled + t, columns(strip)) for t in range(unrolled)]
            for line, factor, term in [(line, a_ref[line], b_ref[line]) for line in lines]:
                state = step(state, factor, term)
                h_ref[line] = state[0]
            return state

        jax.lax.fori_loop(0, turns, steps, (zeros_ref[columns(0)],) * 2)

    out = jax.ShapeDtypeStruct(a.shape, a.dtype)
    # A loaded vector has the layout that the loop carries, which a constant one lacks.
    zeros = jnp.zeros(THREADS, a.dtype)
    return launch(body, out, (matrices, a.shape[2] // width))(a, b, zeros)[:, :n, :c]
