"""Works out the layout of a call of a Numba kernel."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.foreign.host import HostCall, Slot
from jdispatch.foreign.numba.layout import Constant, Group, Layout, Node, Number, Part, Run, View

_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQfdFD"))
# The time to compile a tuple grows faster than its length.
_LONGEST_TUPLE = 64
_MOST_VALUES = 256


class Unsupported(Exception):
    """Names a value that has no Numba type."""


class Arranger:
    """Gives each argument and output its node in the layout, and gathers the numbers."""

    def __init__(
        self, frame: HostCall, per_row: bool, zeroed: bool, sums_copies: bool, half_as_bits: bool
    ) -> None:
        self.frame, self.per_row, self.zeroed = frame, per_row, zeroed
        self.sums_copies, self.half_as_bits = sums_copies, half_as_bits
        self.numbers: list[int] = []
        self._with_tables = False

    def nodes(self, with_tables: bool = False) -> tuple[Node, ...]:
        self._with_tables = with_tables
        inputs = [self._node(argument, self._input) for argument in self.frame.arguments]
        nodes = (*inputs, *(self._node(result, self._output) for result in self.frame.results))
        if (count := len(Layout(nodes, None, False).leaves)) > _MOST_VALUES:
            raise Unsupported(
                f"{count} separate values: the limit is {_MOST_VALUES}, where a list of like items "
                "(of one dtype and rank) counts as one"
            )
        return nodes

    def count(self, count: Any) -> Node:
        is_symbolic = jax.export.is_symbolic_dim(count)
        return self._node(self.frame.add(count) if is_symbolic else count, self._input)

    def _node(self, value: Any, view: Callable[[Slot], View]) -> Node:
        def group(kind: str, names: Iterable[str], items: Iterable[Any]) -> Group:
            return Group(kind, tuple(names), tuple(self._node(item, view) for item in items))

        if isinstance(value, Slot):
            if self.half_as_bits and value.dtype in (jnp.float16, jnp.bfloat16):
                value = dataclasses.replace(value, dtype=np.dtype(np.uint16))
            _require(value.dtype)
            return view(value)
        if isinstance(value, np.dtype):
            return Constant(_require(value))
        if isinstance(value, str):
            return Constant(str(value))
        if value is None:
            return Constant(None)
        if isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating):
            return self._number(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, list | tuple):
            names = getattr(value, "_fields", None)
            return group("record", names, value) if names else _compact(group("tuple", (), value))
        if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
            return group("dict", value, value.values())
        is_pytree = not jax.tree_util.all_leaves([value])
        if is_pytree and dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return group("record", names, [getattr(value, name) for name in names])
        if is_pytree and hasattr(value, "__dict__"):
            return group("record", vars(value), vars(value).values())
        raise Unsupported(f"a `{type(value).__name__}` object")

    def _number(self, value: bool | int | float) -> Number:
        if isinstance(value, float):
            kind, bits = "float", int(np.float64(value).view(np.int64))
        else:
            kind, bits = "bool" if isinstance(value, bool) else "int", operator.index(value)
        if not -(2**63) <= bits < 2**63:
            raise Unsupported("an integer beyond 64 bits")
        self.numbers.append(bits)
        return Number(kind, len(self.numbers))

    def _input(self, slot: Slot) -> View:
        call, per_row = self.frame.call, self.per_row
        # A written argument is read through its result, so that LLVM knows that they overlap.
        is_written, index = slot.index in call.aliases, call.aliases.get(slot.index, slot.index)
        rank = len(slot.core_shape if per_row else slot.shape)
        as_number = not rank and (slot.is_scalar or per_row)
        view = View(is_written, index, slot.dtype, rank, as_number=as_number)
        if not per_row or not slot.batch_rank:
            return view
        batch = tuple(call.batch_shape or ())
        if math.prod(slot.batch_shape) == math.prod(batch):
            return dataclasses.replace(view, part=Part.OWN)
        if math.prod(slot.batch_shape) == 1 or not self._with_tables:
            return view
        rows = jnp.arange(math.prod(slot.batch_shape), dtype=np.int32).reshape(slot.batch_shape)
        table = self.frame.add(jnp.broadcast_to(rows, batch))
        return dataclasses.replace(view, part=Part.LOOKED_UP, table=table.index)

    def _output(self, slot: Slot) -> View:
        call = self.frame.call
        part, rank = Part.WHOLE, len(slot.shape)
        zeroed = self.zeroed and slot.index not in call.aliases.values()
        if slot.index in call.summed and self.sums_copies:
            part, zeroed = Part.CHUNK if self.per_row else Part.OWN, True
        elif self.per_row:
            part, rank = Part.OWN, len(slot.core_shape)
        return View(True, slot.index, slot.dtype, rank, part, writable=True, zeroed=zeroed)


def _compact(group: Group) -> Node:
    items = group.items
    if len(items) > _LONGEST_TUPLE and isinstance(items[0], View | Number):
        run = Run(items[0], len(items))
        return run if run.items == items else group
    return group


def _require(dtype: np.dtype) -> np.dtype:
    if dtype not in _DTYPES:
        raise Unsupported(str(dtype))
    return dtype
