"""The shape language: what stands between the brackets of `Float<*b n>`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    # Unlike the built-ins, these take symbolic sizes.
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2, "min": 3, "max": 3}


@dataclass(frozen=True)
class Arithmetic:
    """An operation on two sizes."""

    symbol: str
    left: Size
    right: Size

    def __str__(self) -> str:
        if self.symbol.isalpha():
            return f"{self.symbol}({self.left},{self.right})"
        level = _PRECEDENCE[self.symbol]
        return f"{_bracket(self.left, level)}{self.symbol}{_bracket(self.right, level + 1)}"


Size = int | str | Arithmetic
"""A number, the name of an axis or of an `int` argument, or arithmetic over those."""


@dataclass(frozen=True)
class Axis:
    """One axis. Its size is None for `_`; a broadcastable one (`#n`) may also be 1."""

    size: Size | None
    broadcast: bool = False

    def __str__(self) -> str:
        return "_" if self.size is None else f"{'#' * self.broadcast}{self.size}"


@dataclass(frozen=True)
class Run:
    """Any number of axes: `*b`, `*#b`, or `...`, which has no name."""

    name: str | None
    broadcast: bool = False

    def __str__(self) -> str:
        return "..." if self.name is None else f"*{'#' * self.broadcast}{self.name}"


Dim = Axis | Run


def _bracket(size: Size, level: int) -> str:
    loose = isinstance(size, Arithmetic) and _PRECEDENCE[size.symbol] < level
    return f"({size})" if loose else str(size)


def names_in(size: Size | None) -> Iterator[str]:
    """The names that `size` depends on."""
    if isinstance(size, str):
        yield size
    elif isinstance(size, Arithmetic):
        yield from names_in(size.left)
        yield from names_in(size.right)


def evaluate(size: Size | None, known: Mapping[str, Any]) -> Any:
    """The value of `size`, an int or a symbolic size; None if it needs a name that is not known."""
    if isinstance(size, str):
        return known.get(size)
    if not isinstance(size, Arithmetic):
        return size
    left, right = evaluate(size.left, known), evaluate(size.right, known)
    return None if left is None or right is None else _OPERATIONS[size.symbol](left, right)
