"""Moving vectors to and from arrays."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from jdispatch.foreign.llvm import cpu, pages
from jdispatch.foreign.llvm.math.values import Value, suffix
from jdispatch.foreign.numba.internals import cgutils
from jdispatch.simd.horizontal import halvings
from jdispatch.simd.native.access import Place, readable, writable
from jdispatch.simd.native.base import (
    INT32,
    INT64,
    Vector,
    as_integer,
    as_word,
    brought,
    call,
    common,
    constant,
    count_of,
    lane_of,
    mask_for,
    numpy_dtype,
    optional,
    packed,
    refuse,
    shuffled,
    vector_like,
    vector_of,
)
from jdispatch.simd.native.networks import Network
from jdispatch.simd.vectors import width_complaint


def _at_place(result: Any, array: Any, others: Any, emit: Callable[..., Any]) -> Any:
    """The compiled form of `fn(array, position, *others)` that is `emit(place, *values)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = Place.of(context, builder, signature, values)
        emitted = emit(place, *(Value(builder, value) for value in values[2:]))
        return context.get_dummy_value() if result == types.none else emitted.ir

    return result(array, types.intp, *others), generate


def load(typing: Any, array: Any, position: Any, width: Any = None) -> Any:
    vector = vector_like(readable(array, position), width)
    return _at_place(vector, array, [optional(width)], lambda place, _: place.load(vector.count))


def load_first(
    typing: Any, array: Any, position: Any, count: Any, rest: Any, width: Any = None
) -> Any:
    vector = vector_like(readable(array, position), width)
    if isinstance(common("load_first", "biuf", rest), Vector):
        vector = common(
            "load_first", "biuf", rest, Vector(array.dtype, vector_like(rest, width).count)
        )

    def emit(place: Place, count: Value, others: Value, _: Value) -> Value:
        return place.load_part(
            count, brought(place.context, place.builder, others.ir, rest, vector)
        )

    return _at_place(vector, array, [types.intp, rest, optional(width)], emit)


def load_masked(typing: Any, array: Any, position: Any, mask: Any) -> Any:
    vector = Vector(readable(array, position), vector_of("load_masked", "b", mask).count)

    def emit(place: Place, mask: Value) -> Value:
        return place.load_part(mask, mask.new(place.context.get_constant_null(vector)))

    return _at_place(vector, array, [mask], emit)


def gather(typing: Any, array: Any, positions: Any) -> Any:
    vector = Vector(readable(array), vector_of("gather", "iu", positions).count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Few processors gather faster than they load one element after another.
        start = Place(context, builder, array, values[0], INT64(0))
        lanes = (lane_of(Value(builder, values[1]), lane).ir for lane in range(vector.count))
        places = (
            start.moved(brought(context, builder, x, positions.dtype, types.intp)) for x in lanes
        )
        return packed([lane_of(place.load(1), 0) for place in places]).ir

    return vector(array, positions), generate


def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    writable(array, position, vector)
    return _at_place(types.none, array, [vector], Place.store)


def store_first(typing: Any, array: Any, position: Any, count: Any, vector: Any) -> Any:
    writable(array, position, vector)
    return _at_place(types.none, array, [types.intp, vector], Place.store_part)


def store_masked(typing: Any, array: Any, position: Any, vector: Any, mask: Any) -> Any:
    writable(array, position, vector)
    mask_for("store_masked", mask, vector)
    return _at_place(types.none, array, [vector, mask], lambda at, x, on: at.store_part(on, x))


def _permutations(module: Any, lanes: int) -> Any:
    """For each mask of a 32-byte register, the 4-byte words that bring its lanes to the front."""
    name, words = f"jdispatch.simd.permutations.{lanes}", 8 // lanes
    if name not in module.globals:
        orders = (sorted(range(8), key=lambda w: ~m >> (w // words) & 1) for m in range(2**lanes))
        data = cgutils.make_bytearray(bytes(word for order in orders for word in order))
        cgutils.global_constant(module, name, data)
    return module.globals[name]


def _compressed(x: Value, mask: Value) -> Value:
    """A register of lanes of 4 or 8 bytes, or a single lane, with those of `mask` first."""
    builder, kind, eight = x.builder, x.ir.type, ir.VectorType(INT32, 8)
    if kind.count == 1:
        return x
    if cpu.has("avx512f"):
        name = f"llvm.x86.avx512.mask.compress.{suffix(kind)}"
        return x.new(call(builder, name, kind, x.ir, x.ir, mask.ir))
    table = _permutations(builder.module, kind.count)
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    order = builder.load(builder.gep(rows, [as_word(as_integer(mask)).ir]), align=1)
    operands = builder.bitcast(x.ir, eight), builder.zext(order, eight)
    return x.new(builder.bitcast(call(builder, "llvm.x86.avx2.permd", eight, *operands), kind))


def store_selected(typing: Any, array: Any, position: Any, vector: Any, mask: Any) -> Any:
    writable(array, position, vector)
    mask_for("store_selected", mask, vector)
    size = numpy_dtype(array).itemsize
    lanes = cpu.vector_bytes() // size
    if size < 4 or lanes > vector.count or not (cpu.has("avx2") or cpu.has("avx512f")):
        lanes = 1

    def emit(place: Place, x: Value, mask: Value) -> Value:
        place.check(vector.count)
        total = x.new(INT64(0))
        for start in range(0, vector.count, lanes):
            part, chosen = (shuffled(v, v, range(start, start + lanes)) for v in (x, mask))
            place.moved(total).store(_compressed(part, chosen))
            total += count_of(chosen)
        return total

    return _at_place(types.int64, array, [vector, mask], emit)


def stream(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    writable(array, position, vector)
    size = vector.count * numpy_dtype(vector).itemsize

    def emit(place: Place, x: Value) -> None:
        address = x.new(x.builder.ptrtoint(place.pointer, INT64))
        text = "`stream` needs an address that is a multiple of the vector's size"
        place.require(lambda: ~(address & (size - 1)).equals(0), ValueError, text)
        place.store(x, size).set_metadata("nontemporal", x.builder.module.add_metadata([INT32(1)]))

    return _at_place(types.none, array, [vector], emit)


def _prefetch(array: Any, position: Any, locality: int) -> Any:
    def emit(place: Place) -> None:
        pages.prefetch(place.builder, place.pointer, locality)

    readable(array, position)
    return _at_place(types.none, array, [], emit)


def prefetch(typing: Any, array: Any, position: Any) -> Any:
    return _prefetch(array, position, 3)


def prefetch_far(typing: Any, array: Any, position: Any) -> Any:
    return _prefetch(array, position, 2)


def never_inline(typing: Any) -> Any:
    return types.none(), lambda _, builder, *__: builder.function.attributes.add("noinline")


def _side(array: Any) -> int:
    return min(16, max(32, cpu.vector_bytes()) // numpy_dtype(array).itemsize)


def square_side(typing: Any, out: Any) -> Any:
    return types.intp(out), lambda *_: INT64(_side(out))


def transpose_square(typing: Any, out: Any, source: Any) -> Any:
    writable(out[0])
    side = _side(out[0])
    loaded, stored = (Vector(readable(matrix[0]), side) for matrix in (source, out))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows_of(kind: Any, matrix: Any) -> list[Place]:
            array, *numbers = cgutils.unpack_tuple(builder, matrix)
            start, step = (
                brought(context, builder, *x, types.intp) for x in zip(numbers, kind[1:])
            )
            first = Place(context, builder, kind[0], array, start.ir)
            return [first.moved(step * row) for row in range(side)]

        rows = [place.load(side) for place in rows_of(source, values[1])]
        rows = [brought(context, builder, row.ir, loaded, stored) for row in rows]
        # Interleaving the upper rows with the lower ones, log2(side) times over, transposes.
        half = side // 2
        zips = [[at + i // 2 + i % 2 * side for i in range(side)] for at in (0, half)]
        for _ in halvings(side):
            rows = [shuffled(a, b, picks) for a, b in zip(rows, rows[half:]) for picks in zips]
        for place, row in zip(rows_of(out, values[0]), rows):
            place.store(row)

    return types.none(out, source), generate


def _network(run: Callable[[Network], None], array: Any, position: Any, count: Any) -> Any:
    writable(array, position)
    size = constant(count, "count") * vector_of("sort_vectors", "iu", Vector(array.dtype)).count
    refuse(width_complaint(size))
    return _at_place(types.none, array, [count], lambda place, _: run(Network(place, size)))


def sort_vectors(typing: Any, array: Any, position: Any, count: Any) -> Any:
    return _network(Network.sort, array, position, count)


def merge_vectors(typing: Any, array: Any, position: Any, count: Any) -> Any:
    return _network(Network.merge, array, position, count)


def add_atomically(typing: Any, array: Any, position: Any, value: Any) -> Any:
    writable(array, position)
    vector_of("add_atomically", "iuf", Vector(array.dtype), value)

    def emit(place: Place, x: Value) -> None:
        place.check(1)
        place.builder.atomic_rmw("fadd" if x.is_float else "add", place.pointer, x.ir, "monotonic")

    return _at_place(types.none, array, [array.dtype], emit)
