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
    shape = *_, n, c = a.shape
    a, b = (padded(x.reshape(-1, n, c), (1, _UNROLLED, THREADS)) for x in (a, b))

    def body(
        matrix: Array, strip: Array, a_ref: Any, b_ref: Any, zeros_ref: Any, h_ref: Any
    ) -> None:
        def steps(turn: Array, state: State) -> State:
            columns = pl.ds(strip * THREADS, THREADS)
            lines = [(matrix, turn * _UNROLLED + t, columns) for t in range(_UNROLLED)]
            for line, factor, term in [(line, a_ref[line], b_ref[line]) for line in lines]:
                state = step(state, factor, term)
                h_ref[line] = state[0]
            return state

        jax.lax.fori_loop(0, a.shape[1] // _UNROLLED, steps, (zeros_ref[...],) * 2)

    out = jax.ShapeDtypeStruct(a.shape, a.dtype)
    # A loaded vector has the layout that the loop carries, which a constant one lacks.
    zeros = jnp.zeros(THREADS, a.dtype)
    h = launch(body, out, (a.shape[0], a.shape[2] // THREADS))(a, b, zeros)
    return h[:, :n, :c].reshape(shape)
