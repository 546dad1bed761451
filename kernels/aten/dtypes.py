"""PyTorch's type promotion, which differs from JAX's."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jdispatch as jd

BOOL, INTEGER, FLOAT, COMPLEX = range(4)

# What a Python number of each category stands for. Floats are 32 bits wide even under x64.
_NUMBER_TYPES = (np.bool_, np.int64, np.float32, np.complex64)


def category(dtype: DTypeLike) -> int:
    """`BOOL`, `INTEGER`, `FLOAT` or `COMPLEX`."""
    if jnp.issubdtype(dtype, jnp.floating):
        return FLOAT
    if jnp.issubdtype(dtype, jnp.integer):
        return INTEGER
    return COMPLEX if jnp.issubdtype(dtype, jnp.complexfloating) else BOOL


def canonical(dtype: DTypeLike) -> np.dtype:
    """`dtype`, narrowed to 32 bits unless `jax_enable_x64` is set."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def given_or(dtype: DTypeLike | None, default: DTypeLike) -> np.dtype:
    """The meaning of an optional `dtype` argument."""
    return canonical(default if dtype is None else dtype)


def as_index(x: Array) -> Array:
    """`x` in the type of PyTorch's indices."""
    return x.astype(canonical(np.int64))


def number_type(number: ArrayLike) -> np.dtype:
    """The type of the tensor that PyTorch makes from a number."""
    return canonical(_NUMBER_TYPES[category(jax.typeof(number).dtype)])


def _join(first: np.dtype, second: np.dtype) -> np.dtype:
    if first == second:
        return first
    with jax.numpy_dtype_promotion("standard"):
        return canonical(jnp.promote_types(first, second))


def result_type(*tensors: ArrayLike, numbers: Sequence[ArrayLike] = ()) -> np.dtype:
    """As `torch.result_type`. A weakly typed scalar among `tensors` counts as a number.

    Tensors with axes decide, then those without, then numbers. A later group has a say only when
    it is of a higher category.
    """
    with_axes, without_axes, weak = [], [], [number_type(number) for number in numbers]
    for tensor in tensors:
        aval = jax.typeof(tensor)
        if aval.ndim:
            with_axes.append(aval.dtype)
        elif aval.weak_type:
            weak.append(number_type(tensor))
        else:
            without_axes.append(aval.dtype)
    result, *rest = (functools.reduce(_join, g) for g in (with_axes, without_axes, weak) if g)
    for dtype in rest:
        if (category(result), category(dtype)) == (FLOAT, COMPLEX):
            result = _join(result, np.dtype(np.complex64))
        elif category(dtype) > category(result):
            result = dtype
    return result


def inexact(dtype: DTypeLike) -> np.dtype:
    """The result type of a function such as `sin`: integers and booleans give float32."""
    return np.dtype(dtype if category(dtype) >= FLOAT else np.float32)


def working(dtype: DTypeLike) -> np.dtype:
    """The type that PyTorch computes in: float32 for narrower floats."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if category(dtype) == FLOAT and dtype.itemsize < 4 else dtype


def accumulator(x: Array, dtype: DTypeLike | None) -> np.dtype:
    """The result type of a sum or product: integers and booleans give int64."""
    return given_or(dtype, x.dtype if category(x.dtype) >= FLOAT else np.int64)


def limits(dtype: DTypeLike) -> np.ndarray:
    """The lowest and the highest value of a type, infinities included."""
    if category(dtype) == INTEGER:
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    return np.array([False, True] if category(dtype) == BOOL else [-np.inf, np.inf], dtype)


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`x` as a strongly typed array. Complex to real drops the imaginary part, as in PyTorch."""
    x = jnp.asarray(x)
    if category(x.dtype) == COMPLEX != category(dtype):
        x = x != 0 if category(dtype) == BOOL else x.real
    return jax.lax.convert_element_type(x, canonical(dtype))


def widen(x: Array) -> Array:
    """`x` in its working type."""
    return cast(x, working(x.dtype))


def promote(*tensors: ArrayLike) -> list[Array]:
    """The tensors in their common type."""
    dtype = result_type(*tensors)
    return [cast(tensor, dtype) for tensor in tensors]


def require(name: str, dtype: DTypeLike, *categories: int) -> None:
    """Refuse a type for which PyTorch does not define the operator."""
    if category(dtype) not in categories:
        words = ("boolean", "integer", "floating-point", "complex")
        allowed = " or ".join(words[c] for c in categories)
        raise jd.ShapeError(f"{name} must be {allowed}, but is {np.dtype(dtype)}; convert it first")


def require_same(**tensors: Array | None) -> None:
    """Refuse mixed types where PyTorch does not promote."""
    dtypes = {name: x.dtype for name, x in tensors.items() if x is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"`{name}` is {dtype}" for name, dtype in dtypes.items())
        raise jd.ShapeError(f"the arguments must have one dtype, but {found}; convert them first")
