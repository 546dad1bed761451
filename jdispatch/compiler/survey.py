"""A quick look at a jaxpr's equations, which tells what is worth lowering for the compiler."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jdispatch.base import compat
from jdispatch.compiler.analysis.costs import UNKNOWN_TRIPS
from jdispatch.compiler.front.bodies import LARGEST_MATRIX, LONGEST_SORT
from jdispatch.primitive.tracing import OPAQUE
from jdispatch.schema import is_key

# Those that are known to fail. Any other is found out when its StableHLO is read.
_MISSING = OPAQUE | {
    "approx_top_k", "conv_general_dilated", "custom_partitioning", "eig", "eigh", "fft", "geqrf",
    "hessenberg", "householder_product", "jdispatch_native", "qr", "reduce_window",
    "reduce_window_max", "reduce_window_min", "reduce_window_sum", "rng_bit_generator", "schur",
    "select_and_gather_add", "select_and_scatter_add", "shard_map", "svd", "top_k", "tridiagonal",
    "tridiagonal_solve",
}  # fmt: skip
MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "iota", "copy"}
)
"""XLA does these for nothing as part of what reads them."""
FACTORIZATIONS = frozenset({"cholesky", "lu", "triangular_solve"})
_ENDS_A_FUSION = FACTORIZATIONS | {
    "argmax", "argmin", "concatenate", "cumsum", "dot_general", "dynamic_update_slice", "gather",
    "reduce_max", "reduce_min", "reduce_prod", "reduce_sum", "scatter", "scatter-add", "stack",
}  # fmt: skip
# XLA's products are faster once even the smallest of the three matrices is larger than this.
_SMALL_MATRIX = 1024
# For more values, the kernel of `searchsorted` gains more than compiling the loop around it would.
_MOST_SEARCHED = 2048
# XLA does these one element at a time. An element takes it as long as so many vector instructions.
_SHORT_ROWS, _LEAST_FULL_ROW = 5, 16
_SCALAR_MATH = {"sin": 3, "cos": 3, "pow": 8, "tan": 20, "cbrt": 20, "atan2": 40}
_SCALAR_MATH |= {} if compat.has_vector_arcs else dict.fromkeys(("asin", "acos", "atan"), 20)
_PLAIN_POWERS = frozenset({-1, -0.5, 0, 0.5, 1, 2, 3})
_MANY_ENTRIES = 512


@dataclasses.dataclass(frozen=True)
class Survey:
    obstacle: str | None = None
    has_large_product: bool = False
    in_loops: float = 0
    """How many equations run inside loops, counting every step."""
    equations: float = 0
    passes: int = 0
    """How many of its equations XLA runs on their own, not as a part of the next."""
    factorizations: int = 0
    scalar_steps: float = 0
    """What the work that XLA does without vectors costs it, in the steps of a `costs.Estimate`."""


_known: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


def obstacle(jaxpr: Any) -> str | None:
    return _of_jaxpr(jaxpr).obstacle


def together(surveys: Iterable[Survey]) -> Survey:
    parts = list(surveys)
    return Survey(
        next((part.obstacle for part in parts if part.obstacle), None),
        any(part.has_large_product for part in parts),
        *(
            sum(getattr(part, field.name) for part in parts)
            for field in dataclasses.fields(Survey)[2:]
        ),
    )


def of_each(eqns: Iterable[Any]) -> Iterator[Survey]:
    """Scalar work on random numbers does not count, so that a sampler such as `cauchy` is JAX's."""
    drawn: set[Any] = set()
    for eqn in eqns:
        found, operands = of(eqn), [var for var in eqn.invars if type(var) is not Literal]
        has_key = any(hasattr(x.aval, "dtype") and is_key(x.aval.dtype) for x in operands)
        if not found.has_large_product and (has_key or not drawn.isdisjoint(operands)):
            drawn.update(eqn.outvars)
            found = found if found.in_loops else dataclasses.replace(found, scalar_steps=0)
        yield found


def of(eqn: Any) -> Survey:
    name = eqn.primitive.name
    if name in _MISSING:
        return Survey(f"the compiler has no `{name}`")
    if eqn.effects:
        inner = next(filter(None, map(obstacle, jaxprs_in_params(eqn.params))), None)
        return Survey(inner or f"`{name}` has an effect")
    for var in (*eqn.invars, *eqn.outvars):
        if why := _type_obstacle(var.aval):
            return Survey(why)
    if name == "reduce":
        return Survey("it reduces with a function of its own, whose order may matter")
    if name in ("lt_to", "le_to") and eqn.outvars[0].aval.size > _MOST_SEARCHED:
        return Survey(f"it searches for more than {_MOST_SEARCHED:,} values at once")
    if name == "sort" and eqn.outvars[0].aval.shape[eqn.params["dimension"]] > LONGEST_SORT:
        return Survey(f"it sorts more than {LONGEST_SORT} elements")
    if name in FACTORIZATIONS and min(eqn.invars[0].aval.shape[-2:]) > LARGEST_MATRIX:
        return Survey(f"it factors or solves with a matrix of over {LARGEST_MATRIX} rows")
    if name == "dot_general":
        return _of_product(eqn)
    if name == "slice" and _picks_entries(eqn.invars[0].aval, eqn.outvars[0].aval):
        return Survey(passes=1)
    bodies = list(jaxprs_in_params(eqn.params))
    if not bodies or name in _ENDS_A_FUSION:
        counts = name not in MOVES, name in _ENDS_A_FUSION, name in FACTORIZATIONS
        return Survey(None, False, 0, *counts, _scalar_steps(eqn))
    found = together(map(_of_jaxpr, bodies))
    if name not in ("scan", "while"):
        return found
    trips = eqn.params.get("length", UNKNOWN_TRIPS)
    steps, scalar = trips * (found.equations + 2), trips * found.scalar_steps
    return dataclasses.replace(found, in_loops=steps, equations=steps, scalar_steps=scalar)


def _scalar_steps(eqn: Any) -> int:
    name = eqn.primitive.name
    if name == "pow" and _may_be_plain(eqn.invars[1]):
        return 0
    if name in _SCALAR_MATH and eqn.outvars[0].aval.dtype.kind == "f":
        return _SCALAR_MATH[name] * eqn.outvars[0].aval.size
    if not (name.startswith("reduce_") and "axes" in eqn.params):
        return 0
    x = eqn.invars[0].aval
    long_axes = [axis for axis, size in enumerate(x.shape) if size > 1][::-1]
    row = [*itertools.takewhile(eqn.params["axes"].__contains__, long_axes)]
    is_short = 1 < math.prod(x.shape[axis] for axis in row) < _LEAST_FULL_ROW
    return int(_SHORT_ROWS * x.size * is_short)


def _may_be_plain(exponent: Any) -> bool:
    is_number = not exponent.aval.shape
    return is_number and (type(exponent) is not Literal or complex(exponent.val) in _PLAIN_POWERS)


def _of_jaxpr(jaxpr: Any) -> Survey:
    if jaxpr not in _known:
        _known[jaxpr] = together(map(of, jaxpr.eqns))
    return _known[jaxpr]


def _type_obstacle(aval: Any) -> str | None:
    if not hasattr(aval, "dtype") or not all(type(size) is int for size in aval.shape):
        return f"the compiler has no type `{aval}`"
    dtype = aval.dtype
    is_missing = (
        isinstance(dtype, np.dtype) and dtype.char not in "?bBhHiIlLqQfdFD" and dtype.itemsize
    )
    return f"the compiler has no type `{dtype}`" if is_missing else None


def _picks_entries(operand: Any, result: Any) -> bool:
    """XLA loads one entry of many short rows lane by lane. The compiler transposes the rows."""
    is_picked = operand.size >= _MANY_ENTRIES and result.shape[-1] == 1
    return bool(is_picked and 1 < operand.shape[-1] < _LEAST_FULL_ROW)


def _of_product(eqn: Any) -> Survey:
    _, (batch, _) = eqn.params["dimension_numbers"]
    count = max(1, math.prod(eqn.invars[0].aval.shape[axis] for axis in batch))
    least, _, most = sorted(var.aval.size // count for var in (*eqn.invars, *eqn.outvars))
    # Many points or colours times one tiny matrix are short rows too.
    has_short_rows = count == 1 and 1 < least <= _LEAST_FULL_ROW
    return Survey(None, least > _SMALL_MATRIX, 0, 1, 1, 0, _SHORT_ROWS * most * has_short_rows)
