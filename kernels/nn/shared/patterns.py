"""Decides between an operator for rows and a compiled region, which takes in its neighbours too."""

import math
from typing import Any

_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "max", "min", "neg", "select_n", "integer_pow", "square"}
    | {"exp", "log", "tanh", "logistic", "erf", "erfc", "sqrt", "rsqrt", "abs"}
)
_NEAR = 8
"""How many equations away a product is looked for."""


def is_better_in_a_region(rows: Any, result: Any) -> bool:
    """Whether elementwise work on the whole of `rows` comes right before or right after.

    Beside a call, XLA would make a pass over memory for it. Work between the products of a network
    does not count: there a region gains no more than the call, and its backward pass would be cut
    off from it.
    """
    if not rows.fits_a_region:
        return False
    size = math.prod(rows.shape)
    beside = [*filter(None, (rows.producer, *result.readers))]
    if not any(
        s.primitive in _ELEMENTWISE and math.prod(s.results[0].shape) == size for s in beside
    ):
        return False
    near = set(beside)
    for _ in range(_NEAR):
        producers = {value.producer for site in beside for value in site.operands}
        readers = {reader for site in beside for value in site.results for reader in value.readers}
        beside = [*filter(None, (producers | readers) - near)]
        near.update(beside)
    return not any(site.primitive in ("dot_general", "conv_general_dilated") for site in near)
