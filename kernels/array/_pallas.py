"""Mosaic GPU kernels. They have run only in Pallas's interpreter, so they are opt-in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Array = jax.Array
THREADS = 128
# Steps whose loads are all in flight before the first is used.
_UNROLLED = 32
# As many keys as a block's registers hold with room to spare.
_CHUNK = 4096
_LEAST = jnp.iinfo(jnp.int32).min


def _launch(body: Callable[..., None], out: Any, grid: tuple[int, int]) -> Any:
    """Runs `body(i, j, *refs)` on a block of `THREADS` threads for each point of the grid."""

    def block(*refs: Any) -> None:
        body(jax.lax.axis_index("i"), jax.lax.axis_index("j"), *refs)

    return plgpu.kernel(block, out_type=out, grid=grid, grid_names=("i", "j"))


def _padded(x: Array, multiples: tuple[int, ...], value: Any = 0) -> Array:
    return jnp.pad(
        x, [(0, -size % m) for size, m in zip(x.shape, multiples)], constant_values=value
    )


def recurrence(a: Array, b: Array) -> Array:
    """A thread for each column, where XLA would launch kernels for each step."""
    shape = *_, n, c = a.shape
    a, b = (_padded(x.reshape(-1, n, c), (1, _UNROLLED, THREADS)) for x in (a, b))

    def body(
        matrix: Array, strip: Array, a_ref: Any, b_ref: Any, zeros_ref: Any, h_ref: Any
    ) -> None:
        def steps(turn: Array, h: Array) -> Array:
            columns = pl.ds(strip * THREADS, THREADS)
            lines = [(matrix, turn * _UNROLLED + t, columns) for t in range(_UNROLLED)]
            for line, factor, term in [(line, a_ref[line], b_ref[line]) for line in lines]:
                h_ref[line] = h = factor * h + term
            return h

        jax.lax.fori_loop(0, a.shape[1] // _UNROLLED, steps, zeros_ref[...])

    out = jax.ShapeDtypeStruct(a.shape, a.dtype)
    # A loaded vector has the layout that the loop carries, which a constant one lacks.
    zeros = jnp.zeros(THREADS, a.dtype)
    h = _launch(body, out, (a.shape[0], a.shape[2] // THREADS))(a, b, zeros)
    return h[:, :n, :c].reshape(shape)


def top_k_positions(x: Array, k: int) -> Array:
    """For `k` up to `THREADS`, in float32. Each round keeps `k` of every chunk of candidates."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32).reshape(-1, x.shape[-1])
    keys = jnp.where(bits < 0, bits ^ jnp.iinfo(jnp.int32).max, bits)
    positions = jnp.broadcast_to(jnp.arange(x.shape[-1], dtype=jnp.int32), keys.shape)
    while True:
        chosen = _best_of_chunks(keys, k)
        keys = jnp.take_along_axis(keys, chosen, -1, mode="fill", fill_value=_LEAST)
        positions = jnp.take_along_axis(positions, chosen, -1, mode="clip")
        if chosen.shape[-1] == k:
            return positions.reshape(*x.shape[:-1], k)


def _best_of_chunks(keys: Array, k: int) -> Array:
    rows, n = keys.shape
    width = min(_CHUNK, -(-n // THREADS) * THREADS)
    keys = _padded(keys, (1, width), _LEAST)
    chunks = keys.shape[1] // width

    def body(row: Array, chunk: Array, keys_ref: Any, places_ref: Any, out_ref: Any) -> None:
        slots = places_ref[pl.ds(0, THREADS)]

        def take_greatest(slot: Array, state: Any) -> Any:
            keys, places, best = state
            place = jnp.where(keys == keys.max(), places, width).min()
            # JAX 0.10 loses the sign of a `where` whose first choice is a scalar.
            left = places != place
            best = jnp.where(slots != slot, best, place)
            return jnp.where(left, keys, _LEAST), jnp.where(left, places, width), best

        state = keys_ref[row, pl.ds(chunk * width, width)], places_ref[...], slots
        out_ref[row, chunk] = jax.lax.fori_loop(0, k, take_greatest, state)[2]

    out = jax.ShapeDtypeStruct((rows, chunks, THREADS), jnp.int32)
    best = _launch(body, out, (rows, chunks))(keys, jnp.arange(width, dtype=jnp.int32))
    starts = jnp.arange(0, chunks * width, width, dtype=jnp.int32)
    return (starts[:, None] + best[..., :k]).reshape(rows, chunks * k)
