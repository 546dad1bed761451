"""Where a Numba kernel's arguments lie in a call frame: all that its machine code depends on.

Sizes and the values of numbers are not part of it, so that they cause no compilation.
"""

import collections
import dataclasses
import enum
import functools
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


@dataclasses.dataclass(frozen=True)
class Run:
    """A long list of like items that lie side by side. A tuple would cost code for each one."""

    first: View | Number
    length: int

    @property
    def items(self) -> "tuple[Node, ...]":
        return tuple(self._item(number) for number in range(self.length))

    def _item(self, number: int) -> View | Number:
        item = dataclasses.replace(self.first, index=self.first.index + number)
        if isinstance(item, View) and item.table is not None:
            return dataclasses.replace(item, table=item.table + number)
        return item


Node = View | Number | Constant | Group | Run


@functools.cache
def record_class(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", names, rename=True)


@dataclasses.dataclass(frozen=True)
class Layout:
    arguments: tuple[Node, ...]
    count: Node | None
    """How many times the kernel is called; `None` is once, with no thread pool."""
    numbered: bool
    """Whether each call gets its number and the count first."""

    @property
    def leaves(self) -> list[Node]:
        found: list[Node] = []
        pending = [*self.arguments, self.count]
        while pending:
            node = pending.pop()
            if isinstance(node, Group):
                pending.extend(node.items)
            elif node is not None:
                found.append(node)
        return found

    @property
    def views(self) -> list[View]:
        """Those that are not in a `Run`."""
        return [node for node in self.leaves if isinstance(node, View)]

    @property
    def runs(self) -> list[Run]:
        return [node for node in self.leaves if isinstance(node, Run)]
