"""Vectors as Python sees them, and the ways to make and convert one.

A `like` argument names a dtype: it is an array, a vector, a number or a dtype. A `width` is a
constant power of two. Without one, a vector `like` gives its own, and any other a vector of
`VECTOR_BYTES`.
"""

import importlib.util
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jdispatch.simd.intrinsics import intrinsic

# The same on every processor, so that sums are added in the same order. LLVM splits a vector
# where registers are narrower.
VECTOR_BYTES = 64
LANES = VECTOR_BYTES // 4
MOST_LANES = 1024
# The kinds of dtype that each operator takes, by NumPy's letters.
BINARY = {
    **dict.fromkeys(["add", "sub", "mul", "floordiv", "mod"], "iuf"),
    **dict.fromkeys(["truediv", "pow"], "f"),
    **dict.fromkeys(["and", "or", "xor"], "biu"),
    **dict.fromkeys(["lshift", "rshift"], "iu"),
}
COMPARISONS = {**dict.fromkeys(["lt", "le", "gt", "ge"], "iuf"), "eq": "biuf", "ne": "biuf"}
UNARY = {"neg": "iuf", "pos": "iuf", "invert": "biu"}


class Vector:
    """Some lanes of one dtype, which never change. A mask is a vector of booleans."""

    __array_ufunc__ = None  # NumPy's scalars then leave `scalar * vector` to the vector.

    def __init__(self, values: Any) -> None:
        self._values = np.array(values)
        self.dtype = self._values.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> Any:
        return self._values[operator.index(index)]

    def __bool__(self) -> bool:
        raise TypeError(
            "a vector is neither true nor false: use `any_lane`, `all_lanes` or `where`"
        )

    def __repr__(self) -> str:
        return f"Vector({self._values}, {self.dtype})"


def complaint(name: str, kinds: str, dtype: np.dtype, scalars: list[np.dtype]) -> str | None:
    """Why `name`, which takes these `kinds`, refuses vectors of `dtype` beside such scalars."""
    if dtype.kind not in kinds:
        return f"`{name}` does not take vectors of {dtype}; `simd.convert` changes a dtype"
    allowed = {"b": "b", "f": "biuf"}.get(dtype.kind, "biu")
    if unfit := [scalar for scalar in scalars if scalar.kind not in allowed]:
        return f"`{name}` can't put a {unfit[0]} in a vector of {dtype}; convert one of them"
    return None


def alike(name: str, kinds: str, *operands: Any) -> list[np.ndarray]:
    """The operands' lanes. A scalar beside a vector takes its dtype and fills every lane."""
    vectors = [np.asarray(x) for x in operands if np.ndim(x)]
    first = vectors[0] if vectors else np.zeros((), np.result_type(*operands))
    if any((x.dtype, x.shape) != (first.dtype, first.shape) for x in vectors):
        found = " and ".join(f"{x.size} lanes of {x.dtype}" for x in vectors)
        raise TypeError(f"`{name}` takes vectors of one dtype and width, not {found}")
    scalars = [np.asarray(x).dtype for x in operands if not np.ndim(x)]
    if why := complaint(name, kinds, first.dtype, scalars):
        raise TypeError(why)
    return [np.broadcast_to(converted(x, first.dtype), first.shape) for x in operands]


def lanewise(name: str, kinds: str, function: Callable[..., Any], *operands: Any) -> Any:
    """As in compiled code, overflow and division by zero give no warning."""
    with np.errstate(all="ignore"):
        result = function(*alike(name, kinds, *operands))
    return Vector(result) if np.ndim(result) else np.asarray(result)[()]


def _method(name: str, kinds: str, order: int = 1) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: lanewise(name, kinds, function, *operands[::order])


for _name, _kinds in (BINARY | COMPARISONS | UNARY).items():
    setattr(Vector, f"__{_name}__", _method(_name, _kinds))
for _name, _kinds in BINARY.items():
    setattr(Vector, f"__r{_name}__", _method(_name, _kinds, -1))


def converted(values: Any, dtype: np.dtype) -> np.ndarray:
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if values.dtype.kind == "f" and dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        cases = [np.isnan(values), values <= float(least), values >= float(most + 1)]
        return np.select(cases, np.array([0, least, most], dtype), result)
    return result


def width_complaint(width: int) -> str | None:
    is_valid = 0 < width <= MOST_LANES and not width & (width - 1)
    return None if is_valid else f"a width is a power of two up to {MOST_LANES}, not {width}"


def width_of(like: Any, width: int | None = None) -> int:
    if width is None:
        return len(like) if isinstance(like, Vector) else VECTOR_BYTES // dtype_of(like).itemsize
    if why := width_complaint(width):
        raise TypeError(why)
    return width


def register_bytes() -> int:
    """The size of the processor's vector registers: 16, 32 or 64. Call it outside the kernel."""
    if importlib.util.find_spec("llvmlite") is None:
        return 16
    from jdispatch.foreign.llvm import cpu

    return cpu.vector_bytes()


@intrinsic
def dtype_of(like: Any) -> np.dtype:
    """The dtype that `like` names."""
    return np.dtype(like.dtype) if isinstance(like, Vector) else np.result_type(like)


@intrinsic
def integer_dtype(like: Any) -> np.dtype:
    """The signed integer dtype of the same size."""
    return np.dtype(f"i{dtype_of(like).itemsize}")


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (False, True)


@intrinsic
def lowest(like: Any) -> Any:
    """The least number of a dtype, which for floats is minus infinity."""
    return dtype_of(like).type(limits(dtype_of(like))[0])


@intrinsic
def highest(like: Any) -> Any:
    """The greatest number of a dtype, which for floats is infinity."""
    return dtype_of(like).type(limits(dtype_of(like))[1])


@intrinsic
def lanes(like: Any) -> int:
    """How many lanes a vector of this kind has. It is a constant, so it can serve as a width."""
    return width_of(like)


@intrinsic
def splat(like: Any, value: Any, width: int | None = None) -> Any:
    """`value` in every lane."""
    return Vector(np.full(width_of(like, width), converted(value, dtype_of(like))))


@intrinsic
def lane_numbers(like: Any, width: int | None = None) -> Any:
    """0, 1, 2 and so on."""
    return Vector(np.arange(width_of(like, width)).astype(dtype_of(like)))


@intrinsic
def first_lanes(like: Any, count: Any, width: int | None = None) -> Any:
    """A mask of the first `count` lanes: none if it is negative, all if it is too large."""
    return Vector(np.arange(width_of(like, width)) < count)


@intrinsic
def convert(vector: Any, like: Any) -> Any:
    """The same lanes in another dtype.

    Integers wrap around. Floats become integers as in JAX: they are rounded towards zero and
    clamped, and NaN gives 0.
    """
    return Vector(converted(vector, dtype_of(like)))


@intrinsic
def bitcast(vector: Any, like: Any) -> Any:
    """The same bits, read as lanes of another dtype."""
    return Vector(alike("bitcast", "iuf", vector)[0].view(dtype_of(like)))


@intrinsic
def as_bits(vector: Any) -> Any:
    """Each lane's bits as a signed integer."""
    return bitcast(vector, integer_dtype(vector))
