"""Arrays on their way into and out of a model, and errors on their way out."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.api.namespaces import ops
from jdispatch.errors import DispatchError, ShapeError, UnsupportedError
from jdispatch.importing.widths import converted

_FLOAT32 = np.dtype(np.float32)
_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating


@dataclasses.dataclass(frozen=True)
class TensorType:
    """A declared dtype and shape; -1 stands for any size."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join('?' if size < 0 else str(size) for size in self.shape)}]"


def narrowed(name: str, value: Any, declared: np.dtype) -> Any:
    """`value` as `jit` can take it. Known numbers that would change on the way are an error."""
    if getattr(value, "dtype", None) is declared is _FLOAT32:  # Nearly always, so it is quick.
        return value
    if isinstance(value, jax.Array):
        may_wrap = _are_integers(value.dtype, declared) and not np.can_cast(value.dtype, declared)
        if may_wrap and not isinstance(value, jax.core.Tracer):
            _require_room(name, np.asarray(value), declared, _beyond_declared(declared))
        return value
    if not isinstance(value, np.ndarray | np.generic | int):
        return value
    array = np.asarray(value)
    if _are_integers(array.dtype, declared):
        _require_room(name, array, declared, _beyond_declared(declared))
        array = array.astype(declared, copy=False)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    _require_room(name, array, dtype, f"{dtype}: set jax_enable_x64")
    return array.astype(dtype, copy=False)


def _are_integers(*dtypes: Any) -> bool:
    return all(jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes)


def _beyond_declared(dtype: np.dtype) -> str:
    return f"{dtype}, which the model declares"


def _require_room(name: str, array: np.ndarray, dtype: np.dtype, limit: str) -> None:
    if np.can_cast(array.dtype, dtype):
        return
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
    if np.any(narrow != array if _are_integers(dtype) else np.isinf(narrow) != np.isinf(array)):
        raise UnsupportedError(f"`{name}` holds numbers beyond {limit}")


def checked(name: str, value: Any, declared: TensorType) -> jax.Array:
    """`value` in the declared dtype, which may differ from its own only in width."""
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    dtype = declared.dtype
    same_kind = any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(dtype, k) for k in _KINDS)
    same_sizes = all(want < 0 or want == size for want, size in zip(declared.shape, array.shape))
    if not (same_kind and same_sizes and array.ndim == len(declared.shape)):
        raise ShapeError(
            f"`{name}` is {array.dtype}[{','.join(map(str, array.shape))}], "
            f"but the model declares {declared}"
        )
    return converted(array, dtype)


def as_result(array: Any) -> jax.Array:
    """`array` in a dtype that `jax_enable_x64` allows. An integer that wraps raises on a CPU."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    narrow = converted(array, dtype)
    if dtype == array.dtype or not _are_integers(dtype):
        return narrow
    with jax.enable_x64(True):
        fits = jnp.all(narrow.astype(array.dtype) == array)
    text = f"a result of the model holds numbers beyond {dtype}: set jax_enable_x64"
    return ops.prim.checked(narrow, fits, text)


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Says in an error which of the model's operators it arose in."""
    try:
        yield
    except DispatchError as error:
        error.add_note(f"in {where}")
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise ShapeError(f"{where} can't take its inputs: {error}") from error
