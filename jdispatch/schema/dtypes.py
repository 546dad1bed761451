"""The names that stand before a shape, and the dtypes that each allows."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.base import compat

# Each family is a set of kinds, as `kind_of` spells them. The names and meanings are jaxtyping's.
FAMILIES = {
    "Float": "f",
    "Int": "i",
    "UInt": "u",
    "Integer": "iu",
    "Complex": "c",
    "Inexact": "fc",
    "Real": "iuf",
    "Num": "iufc",
    "Key": "k",
}
_FLOAT8 = ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
DTYPES: dict[str, np.dtype] = {
    **{
        name: np.dtype(name.lower())
        for name in (
            *("Bool", "BFloat16", "Float16", "Float32", "Float64", "Complex64", "Complex128"),
            *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16, 32, 64)),
        )
    },
    **{f"Float8{layout}": np.dtype(f"float8_{layout}") for layout in _FLOAT8},
    "Float4e2m1fn": np.dtype("float4_e2m1fn"),
}
TENSOR_NAMES = frozenset({"Tensor", *FAMILIES, *DTYPES})

NUMBERS = (bool, int, float, complex)
PLAIN = (*NUMBERS, str, np.dtype, np.generic)
"""Static values that count by value, and that their `repr` identifies."""
JAX_ARRAYS = (jax.ShapeDtypeStruct, jax.core.Tracer, jax.Array, jax.Ref, jax.core.ShapedArray)

_KINDS = {
    "b": jnp.bool_,
    "i": jnp.signedinteger,
    "u": jnp.unsignedinteger,
    "f": jnp.floating,
    "c": jnp.complexfloating,
    "k": jax.dtypes.prng_key,
}
_WEAK_TYPES = {"i": int, "u": int, "f": float, "c": complex}
_DEFAULTS = {"i": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}
_WIDER = {"i": "iufc", "u": "iufc", "f": "fc", "c": "c"}


@functools.lru_cache(maxsize=256)
def kind_of(dtype: Any) -> str:
    """NumPy's letter for the kind, also for bfloat16 and the like; "k" for keys, "?" for others."""
    if getattr(dtype, "kind", None) == "m":  # NumPy counts time spans among the integers.
        return "?"
    return next((kind for kind, base in _KINDS.items() if jnp.issubdtype(dtype, base)), "?")


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def canonical(dtype: Any) -> Any:
    """`dtype` as JAX holds it: narrowed to 32 bits unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def declared(dtype: Any) -> Any:
    """What a program gets when it asks for `dtype` by name."""
    return dtype if compat.allows_explicit_x64() else canonical(dtype)


def dtype_of(value: Any) -> tuple[Any, bool]:
    """The dtype that JAX gives an array, a number or a symbolic size, and whether it is weak."""
    if isinstance(value, JAX_ARRAYS):  # It may have 64 bits though x64 is off, and keeps them.
        return value.dtype, getattr(value, "weak_type", False)
    if isinstance(value, np.ndarray | np.generic):
        return canonical(value.dtype), False
    python_type = next((cls for cls in NUMBERS if isinstance(value, cls)), int)
    return canonical(python_type), python_type is not bool


def default_dtype(family: str) -> Any:
    """The dtype that JAX would pick for a family; None for keys."""
    kinds = FAMILIES[family]
    widest = _DEFAULTS.get("f" if "f" in kinds else kinds[0])
    return widest and canonical(widest)


def promote(members: Iterable[tuple[Any, bool]]) -> Any:
    """JAX's promotion of (dtype, is weak) pairs. Raises ValueError if it has none."""
    # `result_type` reads a Python type as weak, but ignores a `ShapeDtypeStruct`'s flag.
    types = (_WEAK_TYPES.get(kind_of(dtype), dtype) if weak else dtype for dtype, weak in members)
    with compat.explicit_x64_dtypes("allow"):  # These are the dtypes of arrays that exist.
        return jax.dtypes.result_type(*types)


def admit(name: str, dtype: Any, weak: bool) -> Any:
    """The dtype that a value has as a `name`, which differs only for a weak one; None if unfit."""
    if name == "Tensor":
        return dtype
    kind = kind_of(dtype)
    wider = _WIDER.get(kind, "") if weak else ""
    if name in DTYPES:
        wanted = dtype if dtype == DTYPES[name] else declared(DTYPES[name])
        return wanted if wanted == dtype or kind_of(wanted) in wider else None
    if kind in FAMILIES[name]:
        return dtype
    return default_dtype(name) if FAMILIES[name][0] in wider else None
