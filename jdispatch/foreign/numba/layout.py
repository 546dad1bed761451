"""Where a Numba kernel's arguments lie in a call frame: all that its machine code depends on.

Sizes and the values of numbers are not part of it, so that they cause no compilation.
"""

import dataclasses
import enum
from typing import Any

import numpy as np

# The call's attributes, in XLA's order.
LABEL_ATTRIBUTE, NUMBERS_ATTRIBUTE = 0, 1


class Part(enum.Enum):
    """Which part of a buffer the kernel sees in one of its calls, a row or a task."""

    WHOLE = "all of it"
    OWN = "the one with the call's number"
    LOOKED_UP = "the one that a table names, for a buffer that is broadcast"
    CHUNK = "the one shared by a run of calls on one thread"


@dataclasses.dataclass(frozen=True)
class View:
    """An array over the last `rank` axes of a buffer."""

    is_result: bool
    index: int
    dtype: np.dtype
    rank: int
    part: Part = Part.WHOLE
    table: int | None = None
    """The operand that holds a row number for each call."""
    as_number: bool = False
    writable: bool = False
    zeroed: bool = False


@dataclasses.dataclass(frozen=True)
class Number:
    """A `bool`, `int` or `float` in the attribute `numbers`."""

    kind: str
    index: int


CHUNKS = Number("int", 0)
"""How many runs the calls are cut into."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """`None`, a string or a dtype, known to the compiler."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Group:
    """A `"tuple"`, a `"dict"` or a `"record"`, which is a named tuple."""

    kind: str
    names: tuple[str, ...]
    items: "tuple[Node, ...]"


Node = View | Number | Constant | Group


@dataclasses.dataclass(frozen=True)
class Layout:
    arguments: tuple[Node, ...]
    count: Node | None
    """How many times the kernel is called; `None` is once, with no thread pool."""
    numbered: bool
    """Whether each call gets its number and the count first."""

    @property
    def views(self) -> list[View]:
        found, pending = [], [*self.arguments, self.count]
        while pending:
            node = pending.pop()
            if isinstance(node, Group):
                pending.extend(node.items)
            elif isinstance(node, View):
                found.append(node)
        return found
