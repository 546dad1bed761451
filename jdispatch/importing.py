"""What the importers of other frameworks' models share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import DispatchError, ShapeError, UnsupportedError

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


Affine = Callable[[jax.Array], jax.Array]
Activation = tuple[tuple[float, float], bool]
"""As the fused operators of `nn` take it: the bounds to clip to, and whether to gate."""

IDENTITY: Activation = (-math.inf, math.inf), False
ACTIVATIONS: dict[str, Activation] = {
    "relu": ((0.0, math.inf), False),
    "relu6": ((0.0, 6.0), False),
    "hardswish": ((-math.inf, math.inf), True),
}


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What follows a product: maps that are affine in each channel, around one activation."""

    before: tuple[Affine, ...] = ()
    activation: Activation | None = None
    after: tuple[Affine, ...] = ()

    def then(self, step: Affine) -> "Epilogue":
        if self.activation is None:
            return dataclasses.replace(self, before=(*self.before, step))
        return dataclasses.replace(self, after=(*self.after, step))

    def activated(self, activation: Activation) -> "Epilogue | None":
        return None if self.activation else dataclasses.replace(self, activation=activation)

    def folded(self, shape: tuple[int, ...]) -> tuple[jax.Array, Activation]:
        """The `affine` argument of a fused operator, from maps that take arrays of `shape`."""
        rows = *_gain_and_shift(self.before, shape), *_gain_and_shift(self.after, shape)
        return jnp.stack([row.ravel() for row in rows]), self.activation or IDENTITY


def _gain_and_shift(steps: tuple[Affine, ...], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Of `steps` in a row: their slope, and their value at zero."""

    def chain(value: jax.Array) -> jax.Array:
        for step in steps:
            value = step(value)
        return value

    zeros, ones = (jnp.full(shape, n, jnp.float32) for n in (0, 1))
    shift, gain = jax.jvp(chain, (zeros,), (ones,))
    return gain, shift
