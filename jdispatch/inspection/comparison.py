"""Says whether two sets of arrays agree as well as their precision allows."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.primitive.avals import is_inexact
from jdispatch.schema import describe, is_key


def on_host(array: Any) -> np.ndarray:
    """A NumPy copy: the data of a PRNG key, and floating-point numbers in double precision."""
    if is_key(array.dtype):
        array = jax.random.key_data(array)
    if is_inexact(array):
        return np.array(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    return np.array(array)


def typical(values: np.ndarray) -> float:
    """The median magnitude, leaving out zeros and what is not finite. 0 if nothing is left."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def precision(arrays: Iterable[Any]) -> float:
    """The relative error that rounding explains, in a computation on these arrays."""
    formats = [jnp.finfo(x.dtype) for x in arrays if is_inexact(x)]
    return max(({64: 1e-9, 32: 1e-4}.get(f.bits, 4 * float(f.eps)) for f in formats), default=0.0)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """Elements agree within `atol + rtol * |expected|`. A NaN agrees with a NaN.

    `rtol` defaults to the precision of the result and of `operands`, and `atol` to `rtol` times the
    result's typical magnitude, so that neither depends on the scale of the data.
    """

    operands: float = 0.0
    rtol: float | None = None
    atol: float | None = None

    @classmethod
    def of(
        cls, operands: Sequence[Any], rtol: float | None = None, atol: float | None = None
    ) -> "Tolerance":
        return cls(precision(x for x in operands if not jax.typeof(x).weak_type), rtol, atol)

    def relative(self, results: Iterable[Any]) -> float:
        return max(self.operands, precision(results)) if self.rtol is None else self.rtol

    def difference(self, actual: Sequence[Any], expected: Sequence[Any]) -> str | None:
        """Describes the first array of `actual` that does not agree."""
        types = [[(x.shape, x.dtype) for x in side] for side in (actual, expected)]
        if types[0] != types[1]:
            found, wanted = (", ".join(map(describe, side)) for side in (actual, expected))
            return f"the results are {found}, not {wanted}"
        for index, (ours, theirs) in enumerate(zip(actual, expected)):
            if text := self.compare(on_host(ours), on_host(theirs), self.relative([theirs])):
                return f"result {index} {text}" if len(actual) > 1 else f"the result {text}"
        return None

    def compare(self, actual: np.ndarray, expected: np.ndarray, rtol: float) -> str | None:
        if expected.dtype.kind in "fc":
            atol = rtol * typical(expected) if self.atol is None else self.atol
            wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
        else:
            wrong = np.asarray(actual != expected)
        return mismatch(actual, expected, wrong) if wrong.any() else None


def mismatch(actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    ours, theirs = (
        f"{x[first]:.7g}" if x.dtype.kind in "fc" else x[first] for x in (actual, expected)
    )
    if not first:
        return f"is {ours}, not {theirs}"
    place = ", ".join(map(str, first))
    return f"is {ours} at [{place}], not {theirs} ({wrong.sum()} of {wrong.size} elements differ)"
