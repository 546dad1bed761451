"""Reads and writes of an array's elements, with their bounds checks."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from jdispatch.foreign.llvm import cpu
from jdispatch.foreign.llvm.math.values import Value, suffix
from jdispatch.foreign.numba.internals import cgutils
from jdispatch.simd.native.base import (
    INT32,
    as_integer,
    call,
    first_lanes_mask,
    lane_type,
    refuse,
    vector_of,
    zeros_count,
)


def readable(array: Any, position: Any = types.intp) -> Any:
    """Checks the types of an array and a position, and returns the array's dtype."""
    if not isinstance(array, types.Array) or array.layout != "C":
        refuse(f"vectors are loaded from and stored to C-contiguous arrays, not {array}")
    if not isinstance(position, types.Integer):
        refuse(f"a position is an integer, not {position}")
    return lane_type(array)


def writable(array: Any, position: Any = types.intp, vector: Any = None) -> None:
    dtype = readable(array, position)
    if not array.mutable:
        refuse("can't store to a read-only array, such as a kernel's argument")
    if vector is not None and vector_of("store", "biuf", vector).dtype != dtype:
        refuse(f"can't store a vector of {vector.dtype} in an array of {dtype}")


class Place:
    """A position in an array. Booleans are bytes in memory, and bits in a vector."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, position: Any) -> None:
        self.context, self.builder, self.kind, self._array = context, builder, kind, array
        self.array = context.make_array(kind)(context, builder, array)
        self.position = Value(builder, position)
        self.pointer = builder.gep(self.array.data, [position])

    @classmethod
    def of(cls, context: Any, builder: Any, signature: Any, values: Any) -> "Place":
        """The place that a call's first two arguments name."""
        return cls(context, builder, signature.args[0], values[0], values[1])

    def moved(self, distance: Value) -> "Place":
        position = (self.position + distance).ir
        return Place(self.context, self.builder, self.kind, self._array, position)

    def require(self, fails: Callable[[], Value], error: type, text: str) -> None:
        if self.context.enable_boundscheck:
            with self.builder.if_then(fails().ir, likely=False):
                self.context.call_conv.return_user_exc(self.builder, error, (text,))

    def check(self, stop: int | Value, start: int | Value = 0) -> None:
        """That the elements from `start` to `stop` after this one, if any, are in the array."""

        def fails() -> Value:
            first, count = self.position + start, self.position.like(stop) - start
            room = first.new(self.array.nitems) - count
            return (count > 0) & ((first < 0) | (first > room))

        self.require(fails, IndexError, "a vector's position is outside its array")

    def address(self, width: int) -> Any:
        lanes = ir.VectorType(self.context.get_data_type(self.kind.dtype), width)
        return self.builder.bitcast(self.pointer, lanes.as_pointer())

    def _from_memory(self, data: Any) -> Value:
        x = Value(self.builder, data)
        return ~x.equals(0) if self.kind.dtype == types.boolean else x

    def _for_memory(self, x: Value) -> Any:
        return (x.cast("zext", ir.IntType(8)) if self.kind.dtype == types.boolean else x).ir

    def load(self, width: int) -> Value:
        self.check(width)
        return self._from_memory(self.builder.load(self.address(width), align=1))

    def store(self, x: Value, align: int = 1) -> Any:
        self.check(x.ir.type.count)
        return self.builder.store(self._for_memory(x), self.address(x.ir.type.count), align=align)

    def _parts(self, lanes: Value, width: int) -> Iterator[Value | None]:
        """Runs the caller's loop body for a whole vector, with `None`, and for a part's mask.

        `lanes` is a mask, or a count of first lanes.
        """
        if not lanes.is_vector:
            is_whole = lanes >= width
        else:  # Masks cost nothing under AVX-512.
            is_whole = as_integer(lanes).equals(-1) & int(not cpu.has("avx512f"))
        with self.builder.if_else(is_whole.ir, likely=None if lanes.is_vector else True) as (
            whole,
            part,
        ):
            with whole:
                yield None
            with part:
                if lanes.is_vector:
                    bits = as_integer(lanes)
                    self.check(width - zeros_count(bits, "ctlz"), zeros_count(bits, "cttz"))
                else:
                    self.check(lanes)
                yield lanes if lanes.is_vector else first_lanes_mask(lanes, width)

    def load_part(self, lanes: Value, rest: Value) -> Value:
        width, others = rest.ir.type.count, self._for_memory(rest)
        result = cgutils.alloca_once(self.builder, rest.ir.type)
        for mask in self._parts(lanes, width):
            if mask is None:
                loaded = self.load(width)
            else:
                name = f"llvm.masked.load.{suffix(others.type)}.p0"
                operands = self.address(width), INT32(1), mask.ir, others
                loaded = self._from_memory(call(self.builder, name, others.type, *operands))
            self.builder.store(loaded.ir, result)
        return rest.new(self.builder.load(result))

    def store_part(self, lanes: Value, x: Value) -> None:
        width, data = x.ir.type.count, self._for_memory(x)
        for mask in self._parts(lanes, width):
            if mask is None:
                self.store(x)
            else:
                name = f"llvm.masked.store.{suffix(data.type)}.p0"
                call(
                    self.builder, name, ir.VoidType(), data, self.address(width), INT32(1), mask.ir
                )
