"""What the `linalg` operators share: a compiled kernel for a batch of small matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jdispatch as jd

BATCHED = [jd.traits.Batched]
LARGEST = 8
_LEAST_BATCH = 16


def are_small(a: Any, *others: Any, largest: int = LARGEST, **_: Any) -> bool:
    matrices = [x for x in (a, *others) if hasattr(x, "shape")]
    fit = all(x.size and max(x.shape[-2:]) <= largest and x.dtype == a.dtype for x in matrices)
    is_many = math.prod(a.shape[:-2]) >= _LEAST_BATCH
    return bool(fit and is_many and a.dtype in ("float32", "float64"))


def register_lanes(
    operator: Any, body: Callable[..., Any], flops: int, largest: int = LARGEST
) -> None:
    """Makes `body` the CPU kernel for matrices with up to `largest` rows and columns.

    LAPACK takes one matrix a call, which costs more than the arithmetic of a small one. `flops`
    times the rows, the columns and the least of the two is about that arithmetic.
    """

    def cost(a: Any, *others: Any, **_: Any) -> Any:
        last = others[0].shape[-1] if others and hasattr(others[0], "shape") else min(a.shape[-2:])
        return flops * a.size * last

    when = functools.partial(are_small, largest=largest)
    operator.register_kernel("cpu", name="lanes", when=when)(jd.compiled_kernel(body))
    operator.register_interface(jd.interfaces.Cost, cost)
