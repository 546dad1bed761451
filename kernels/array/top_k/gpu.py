"""The Mosaic GPU kernel of `top_k`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ..shared.gpu import THREADS, launch, padded

Array = jax.Array
# As many keys as a block's registers hold with room to spare.
_CHUNK = 4096
_LEAST = jnp.iinfo(jnp.int32).min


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
    keys = padded(keys, (1, width), _LEAST)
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
    best = launch(body, out, (rows, chunks))(keys, jnp.arange(width, dtype=jnp.int32))
    starts = jnp.arange(0, chunks * width, width, dtype=jnp.int32)
    return (starts[:, None] + best[..., :k]).reshape(rows, chunks * k)
