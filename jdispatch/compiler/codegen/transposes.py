"""Loads and stores of vectors whose lanes each lie at their own place in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from jdispatch.compiler.codegen.code import INT32, Code
from jdispatch.foreign.llvm.builder import WORD
from jdispatch.foreign.llvm.math.values import suffix

SQUARE_BYTES = 16
"""Processors shuffle fastest within each part of a register of this size."""


def each_lane(code: Code, address: Any, offsets: Any, value: Any = None) -> Any:
    """Loads a vector, or stores `value`, with each lane at its own offset from `address`."""
    kind = ir.VectorType(address.type.pointee, code.lanes)

    def define(b: Any, address: Any, offsets: Any, value: Any = None) -> Any:
        result = kind(ir.Undefined)
        for lane in map(INT32, range(code.lanes)):
            place = b.gep(address, [b.extract_element(offsets, lane)])
            if value is None:
                result = b.insert_element(result, b.load(place), lane)
            else:
                b.store(b.extract_element(value, lane), place)
        return result

    name = f"{'gather' if value is None else 'scatter'}.{suffix(kind)}"
    return _call(code, name, kind, define, address, offsets, *([] if value is None else [value]))


def load(code: Code, address: Any, stride: int, side: int) -> list[Any]:
    """`side` neighbours from each lane's item, which lie `stride` apart, as a vector each."""
    kind = ir.VectorType(address.type.pointee, code.lanes)
    returned = ir.ArrayType(kind, side)

    def define(b: Any, address: Any) -> Any:
        parts = [b.load(place, align=1) for place in _places(b, address, stride, side, code.lanes)]
        result = returned(ir.Undefined)
        rows = [_joined(b, parts[row::side]) for row in range(side)]
        for index, vector in enumerate(_transposed(b, rows)):
            result = b.insert_value(result, vector, index)
        return result

    found = _call(code, f"load.{stride}.{suffix(kind)}", returned, define, address)
    return [code.extract_value(found, index) for index in range(side)]


def store(code: Code, address: Any, stride: int, vectors: Sequence[Any]) -> None:
    """The reverse of `load`."""
    side = len(vectors)

    def define(b: Any, address: Any, *vectors: Any) -> Any:
        rows = _transposed(b, vectors)
        for lane, place in enumerate(_places(b, address, stride, side, code.lanes)):
            row, first = rows[lane % side], lane - lane % side
            b.store(_shuffled(b, row, row, range(first, first + side)), place, align=1)
        return INT32(0)

    _call(code, f"store.{stride}.{suffix(vectors[0].type)}", INT32, define, address, *vectors)


def _places(b: Any, address: Any, stride: int, side: int, lanes: int) -> list[Any]:
    kind = ir.VectorType(address.type.pointee, side).as_pointer()
    return [b.bitcast(b.gep(address, [WORD(lane * stride)]), kind) for lane in range(lanes)]


def _shuffled(b: Any, x: Any, y: Any, picks: Sequence[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(INT32, len(picks))(list(map(INT32, picks))))


def _joined(b: Any, parts: Sequence[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [_shuffled(b, x, y, both) for x, y in zip(parts[::2], parts[1::2])]
    return parts[0]


def _transposed(b: Any, rows: Sequence[Any]) -> Sequence[Any]:
    """Each square of the rows: the upper ones are zipped with the lower, `log2(side)` times."""
    side, count = len(rows), rows[0].type.count
    low = [i - i % side + i % side // 2 + i % 2 * count for i in range(count)]
    zips = low, [pick + side // 2 for pick in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows, rows[side // 2 :])
        rows = [_shuffled(b, x, y, picks) for x, y in pairs for picks in zips]
    return rows


def _call(code: Code, name: str, kind: Any, define: Callable[..., Any], *operands: Any) -> Any:
    """Calls a function that is defined once for each module, which is quicker to emit."""
    name = f"jdispatch.{name}"
    if name not in code.module.globals:
        function = ir.Function(code.module, ir.FunctionType(kind, [x.type for x in operands]), name)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        b = ir.IRBuilder(function.append_basic_block())
        b.ret(define(b, *function.args))
    return code.call(code.module.globals[name], operands)
