"""What the importers of other frameworks' models share."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import DispatchError, ShapeError
from jdispatch.legacy import UnsupportedError

_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating


@dataclasses.dataclass(frozen=True)
class TensorType:
    """A declared dtype and shape; -1 stands for any size."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join('?' if size < 0 else str(size) for size in self.shape)}]"


def narrowed(name: str, array: np.ndarray) -> np.ndarray:
    """`array` in a dtype that JAX has, which must hold its numbers."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) != np.isinf(array)
    if lost.any():
        raise UnsupportedError(f"`{name}` holds numbers beyond {dtype}: set jax_enable_x64")
    return narrow


def checked(name: str, value: Any, declared: TensorType) -> jax.Array:
    """`value` in the declared dtype, which may differ from its own only in width."""
    array = jnp.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(declared.dtype)
    same_kind = any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(dtype, k) for k in _KINDS)
    same_sizes = all(want < 0 or want == size for want, size in zip(declared.shape, array.shape))
    if not (same_kind and same_sizes and array.ndim == len(declared.shape)):
        raise ShapeError(
            f"`{name}` is {array.dtype}[{','.join(map(str, array.shape))}], "
            f"but the model declares {declared}"
        )
    return array.astype(dtype)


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
