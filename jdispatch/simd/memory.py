"""Moves vectors to and from arrays.

A position counts elements from the start of a C-contiguous array of any rank. With `boundscheck`
on, and always from Python, touching an element outside the array raises `IndexError`.
"""

from typing import Any

import numpy as np

from jdispatch.foreign import numba_helper
from jdispatch.simd.intrinsics import intrinsic
from jdispatch.simd.vectors import (
    VECTOR_BYTES,
    Vector,
    alike,
    convert,
    converted,
    dtype_of,
    first_lanes,
    lanes,
    width_of,
)

# Data beyond this many bytes pushes its own start out of a last-level cache.
_CACHE_BYTES = 24 << 20
Matrix = tuple[np.ndarray, int, int]
"""An array, the position of the matrix's first element, and the distance between its rows."""


def _flat(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise TypeError("vectors are loaded from and stored to C-contiguous arrays")
    if (outside := positions[(positions < 0) | (positions >= array.size)]).size:
        raise IndexError(f"position {outside[0]} is outside an array of {array.size} elements")
    return array.reshape(-1)


def _load(array: np.ndarray, position: Any, mask: Any, rest: Any) -> Any:
    active = np.flatnonzero(mask)
    values = np.full(len(mask), converted(rest, array.dtype))
    values[active] = gather(array, int(position) + active)
    return Vector(values)


@intrinsic
def load(array: np.ndarray, position: Any, width: int | None = None) -> Any:
    """The vector that starts at `position`."""
    return gather(array, int(position) + np.arange(width_of(array, width)))


@intrinsic
def load_first(
    array: np.ndarray, position: Any, count: Any, rest: Any, width: int | None = None
) -> Any:
    """As `load`, for the first `count` lanes. The others are `rest`, a number or a vector.

    With the number of elements left as `count`, one loop serves a row and its last few elements.
    """
    return _load(array, position, first_lanes(rest if np.ndim(rest) else array, count, width), rest)


@intrinsic
def load_masked(array: np.ndarray, position: Any, mask: Any) -> Any:
    """As `load`, but lanes outside `mask` are zero and their memory is not touched."""
    return _load(array, position, mask, 0)


@intrinsic
def gather(array: np.ndarray, positions: Any) -> Any:
    """The element at each lane of a vector of integers."""
    [positions] = alike("gather", "iu", positions)
    return Vector(_flat(array, positions)[positions])


@intrinsic
def store(array: np.ndarray, position: Any, vector: Any) -> None:
    """Writes a vector of the array's dtype from `position` on."""
    store_first(array, position, len(vector), vector)


@intrinsic
def store_first(array: np.ndarray, position: Any, count: Any, vector: Any) -> None:
    """As `store`, for the first `count` lanes."""
    store_masked(array, position, vector, np.arange(len(vector)) < count)


@intrinsic
def store_masked(array: np.ndarray, position: Any, vector: Any, mask: Any) -> None:
    """As `store`, for the lanes of `mask` alone."""
    if vector.dtype != array.dtype:
        raise TypeError(f"can't store a vector of {vector.dtype} in an array of {array.dtype}")
    active = np.flatnonzero(mask)
    _flat(array, int(position) + active)[int(position) + active] = np.asarray(vector)[active]


@intrinsic
def store_selected(array: np.ndarray, position: Any, vector: Any, mask: Any) -> int:
    """Writes the lanes of `mask` side by side, and returns their number.

    There must be room for the whole vector. What follows those lanes in it may be overwritten.
    """
    order = np.argsort(~np.asarray(mask), stable=True)
    store(array, position, np.asarray(vector)[order])
    return int(np.count_nonzero(mask))


@intrinsic
def stream(array: np.ndarray, position: Any, vector: Any) -> None:
    """As `store`, past the caches. The address must be a multiple of the vector's size."""
    if (array.ctypes.data + int(position) * array.itemsize) % np.asarray(vector).nbytes:
        raise ValueError("`stream` needs an address that is a multiple of the vector's size")
    store(array, position, vector)


@numba_helper
def should_stream(out: np.ndarray, arrays: int) -> bool:
    """Whether rows should go to `out` past the caches, in a pass over `arrays` arrays like it."""
    is_aligned = (np.intp(out.ctypes.data) | out.shape[-1] * out.itemsize) % VECTOR_BYTES == 0
    return bool(is_aligned and arrays * out.nbytes >= _CACHE_BYTES)


@numba_helper(inline=True)
def write(out: np.ndarray, position: int, count: int, vector: Any, streams: bool) -> None:
    """`stream` if `streams`, which spares the read that precedes a write, or else `store_first`."""
    if streams:
        stream(out, position, vector)
    else:
        store_first(out, position, count, vector)


@intrinsic
def prefetch(array: np.ndarray, position: Any) -> None:
    """Starts to fetch the cache line at `position`. Harmless outside the array."""


@intrinsic
def prefetch_far(array: np.ndarray, position: Any) -> None:
    """As `prefetch`, into the second-level cache, for data that is not needed soon."""


@numba_helper(inline=True)
def read_ahead(array: np.ndarray, position: int, vectors: int) -> int:
    """Prefetches so many vectors, and returns the position after them."""
    for _ in range(vectors):
        prefetch(array, position)
        position += lanes(array)
    return position


@numba_helper
def aligned_empty(size: int, like: Any) -> np.ndarray:
    """A flat array, not cleared, that starts at a multiple of `VECTOR_BYTES`."""
    memory = np.empty(size + VECTOR_BYTES, dtype_of(like))
    skip = -np.intp(memory.ctypes.data) % VECTOR_BYTES // memory.itemsize
    return memory[skip : skip + size]


@intrinsic
def never_inline() -> None:
    """Keeps LLVM from copying the calling helper into its callers, which is slow to compile."""


@intrinsic
def square_side(out: np.ndarray) -> int:
    """The side of the squares that are transposed in registers."""
    return 8


@intrinsic
def transpose_square(out: Matrix, source: Matrix) -> None:
    rows, columns = np.indices((square_side(out[0]),) * 2)
    values = gather(source[0], source[1] + rows * source[2] + columns)
    positions = out[1] + columns * out[2] + rows
    _flat(out[0], positions)[positions] = converted(values, out[0].dtype)


@numba_helper
def transpose(out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copies `source[:rows, :columns]` transposed into `out`, converting the dtype."""
    never_inline()
    side = square_side(out[0])
    if min(rows, columns) < side:
        for i in range(rows):
            for j in range(columns):
                element = load(source[0], source[1] + i * source[2] + j, 1)
                store(out[0], out[1] + j * out[2] + i, convert(element, out[0]))
        return
    for next_i in range(0, rows, side):
        for next_j in range(0, columns, side):
            # The last squares overlap their neighbours, to stay inside the matrix.
            i, j = min(next_i, rows - side), min(next_j, columns - side)
            transpose_square(
                (out[0], out[1] + j * out[2] + i, out[2]),
                (source[0], source[1] + i * source[2] + j, source[2]),
            )


@intrinsic
def sort_vectors(array: np.ndarray, position: Any, count: int) -> None:
    """Sorts the integers in `count` vectors from `position` on. `count` is a constant width."""
    values = load(array, position, count * lanes(array))
    store(array, position, np.sort(alike("sort_vectors", "iu", values)[0]))


@intrinsic
def merge_vectors(array: np.ndarray, position: Any, count: int) -> None:
    """As `sort_vectors` in fewer steps, for integers that rise and then fall, or the reverse."""
    sort_vectors(array, position, count)


@intrinsic
def add_atomically(array: np.ndarray, position: Any, value: Any) -> None:
    """Adds to an element that other tasks add to as well."""
    store(array, position, load(array, position, 1) + value)
