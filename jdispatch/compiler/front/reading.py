"""Reads a StableHLO module into a `Program`."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jdispatch.compiler.graph import Along, Block, Op, Program, Unsupported, Value, whole

_DTYPES = {
    "i1": "bool", "f32": "float32", "f64": "float64", "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_ELEMENTWISE = frozenset({
    "abs", "add", "and", "atan2", "cbrt", "ceil", "complex", "convert", "cosine",
    "count_leading_zeros", "divide", "exp2", "exponential", "exponential_minus_one", "floor", "fma",
    "imag", "is_finite", "log", "log2", "log_plus_one",
    "maximum", "minimum", "multiply", "negate", "not", "or",
    "popcnt", "real", "remainder", "round_nearest_afz", "round_nearest_even", "rsqrt",
    "select", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sine", "sqrt",
    "subtract", "tan", "tanh", "xor",
})  # fmt: skip
_AS_THEY_ARE = frozenset({"dynamic_slice", "dynamic_update_slice"})
_IDENTITIES = frozenset({"optimization_barrier", "sharding_constraint"})
_NEUTRAL = {"add": 0, "multiply": 1, "xor": 0}
_GATHER = (
    "offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims",
    "start_index_map", "index_vector_dim",
)  # fmt: skip
_SCATTER = (
    "update_window_dims", "inserted_window_dims", "input_batching_dims",
    "scatter_indices_batching_dims", "scattered_dims_to_operand_dims", "index_vector_dim",
)  # fmt: skip


def read(module: Any) -> Program:
    with module.context:
        reader = _Reader(ir.SymbolTable(module.operation))
        return Program(reader.region(reader.functions["main"].regions[0]), reader.tables)


class _Reader:
    """A method `read_x(op, operands)` gives the results of the operation `x`."""

    def __init__(self, functions: Any) -> None:
        self.functions = functions
        self.values: dict[Any, Value] = {}
        self.tables: dict[Value, np.ndarray] = {}
        self.numbers: dict[Value, Any] = {}
        self.products: dict[Value, Any] = {}
        """For a product, its block and a function that makes it again, transposed."""
        self.block = Block()
        self._parse = functools.cache(_parse_type)

    def new(self, value: Any) -> Value:
        return Value(*self._parse(value.type))

    def region(self, region: Any, given: Sequence[Value] | None = None) -> Block:
        outer = self.block
        parameters = list(map(self.new, region.blocks[0].arguments) if given is None else given)
        block = self.block = Block(parameters)
        block.results, self.block = self._inline(region, parameters), outer
        return block

    def _inline(self, region: Any, given: Sequence[Value]) -> list[Value]:
        [source] = region.blocks
        self.values.update(zip(source.arguments, given))
        for view in source.operations:
            op = view.operation
            name, operands = op.name.partition(".")[2], [self.values[x] for x in op.operands]
            if name != "return":
                self.values.update(zip(op.results, self._results(name, op, operands)))
        return operands

    def _results(self, name: str, op: Any, operands: list[Value]) -> Sequence[Value]:
        if name in _IDENTITIES:
            return operands
        results = list(map(self.new, op.results))
        if not any(result.size for result in results):
            return [self.block.add("empty", [], result) for result in results]
        result = results[0]
        if name in _ELEMENTWISE:
            return [
                self.block.add(name, [self.block.spread(x, result.shape) for x in operands], result)
            ]
        if name in _AS_THEY_ARE:
            return [self.block.add(name, operands, result)]
        method: Callable[..., Any] | None = getattr(self, f"read_{name}", None)
        if method is None:
            raise Unsupported(f"the compiler has no `{name}`")
        found = method(op, operands)
        return [found] if isinstance(found, Value) else found

    def _add(self, name: str, op: Any, operands: list[Value], **attributes: Any) -> list[Value]:
        results, blocks = list(map(self.new, op.results)), list(map(self.region, op.regions))
        self.block.ops.append(Op(name, operands, results, attributes, blocks))
        return results

    def _view(self, op: Any, operand: Value, axes: Any) -> Value:
        return self.block.view(operand, self.new(op.result).shape, axes)

    def read_constant(self, op: Any, _: Any) -> Value:
        result = self.new(op.result)
        numbers = _numbers(op, result.dtype)
        if numbers.size == 1:
            result = self.block.full(result.shape, result.dtype, numbers.item())
            self.numbers[result] = numbers.item()
        else:
            self.tables[result] = numbers.reshape(result.shape)
        return result

    def read_call(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        return self._inline(self.functions[op.attributes["callee"].value].regions[0], operands)

    def read_composite(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        function = self.functions[op.attributes["decomposition"].value]
        return self._inline(function.regions[0], operands)

    def read_custom_call(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        target = op.attributes["call_target_name"].value
        if target not in ("any", "empty"):
            raise Unsupported(f"it calls the native code `{target}`")
        return self._add(target, op, operands)

    def read_iota(self, op: Any, _: Any) -> Sequence[Value]:
        return self._add("iota", op, [], axis=op.attributes["iota_dimension"].value)

    def read_compare(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        if "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"]):
            operands = list(map(self._ranks, operands))
        direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"])
        return self._add(direction.value.lower(), op, operands)

    def _ranks(self, x: Value) -> Value:
        """Integers in the floats' total order: the bits, with negative magnitudes flipped."""
        dtype, block = np.dtype(f"i{x.dtype.itemsize}"), self.block
        flips = bits = block.add("bitcast_convert", [x], Value(x.shape, dtype))
        for name, by in (("arithmetic", 8 * dtype.itemsize - 1), ("logical", 1)):
            count = block.full(x.shape, dtype, by)
            flips = block.add(f"shift_right_{name}", [flips, count], bits.like())
        return block.add("xor", [bits, flips], bits.like())

    def read_power(self, op: Any, operands: list[Value]) -> Value:
        """XLA too multiplies or divides for the commonest exponents."""
        (x, y), block = operands, self.block
        if x.dtype.kind in "iu":
            raise Unsupported("it raises an integer to a power")
        if (exponent := self.numbers.get(y)) == -1:
            return block.add("divide", [block.full(x.shape, x.dtype, 1), x], x.like())
        if exponent not in (1, 2, 3):
            return block.add("power", operands, x.like())
        factors = [x] * int(exponent.real)
        return functools.reduce(lambda *pair: block.add("multiply", pair, x.like()), factors)

    def read_clamp(self, op: Any, operands: list[Value]) -> Value:
        low, x, high = (self.block.spread(value, operands[1].shape) for value in operands)
        return self.block.add(
            "minimum", [self.block.add("maximum", [x, low], x.like()), high], x.like()
        )

    def read_bitcast_convert(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        if self.new(op.result).shape != operands[0].shape:
            raise Unsupported("it casts bits to a dtype of another width")
        return self._add("bitcast_convert", op, operands)

    def read_reduce_precision(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        info, kept = np.finfo(operands[0].dtype), op.attributes
        if kept["exponent_bits"].value < info.nexp or kept["mantissa_bits"].value < info.nmant:
            raise Unsupported("the compiler has no `reduce_precision`")
        return operands

    def read_broadcast_in_dim(self, op: Any, operands: list[Value]) -> Value:
        pairs = zip(operands[0].shape, _ints(op, "broadcast_dimensions"))
        result = self._view(op, operands[0], [Along(None if n == 1 else axis) for n, axis in pairs])
        self.numbers[result] = self.numbers.get(operands[0])
        return result

    def read_transpose(self, op: Any, operands: list[Value]) -> Value:
        order, (block, product) = (
            _ints(op, "permutation"),
            self.products.get(operands[0], (None, None)),
        )
        if block is self.block:
            return product(order)
        return self._view(op, operands[0], [Along(order.index(a)) for a in range(len(order))])

    def read_slice(self, op: Any, operands: list[Value]) -> Value:
        pairs = zip(_ints(op, "start_indices"), _ints(op, "strides"))
        return self._view(op, operands[0], [Along(a, *pair) for a, pair in enumerate(pairs)])

    def read_reverse(self, op: Any, operands: list[Value]) -> Value:
        turned, sizes = _ints(op, "dimensions"), enumerate(operands[0].shape)
        axes = [Along(a, n - 1, -1) if a in turned else Along(a) for a, n in sizes]
        return self._view(op, operands[0], axes)

    def read_reshape(self, op: Any, operands: list[Value]) -> Value:
        [x], result = operands, self.new(op.result)
        if [n for n in x.shape if n != 1] != [n for n in result.shape if n != 1]:
            return self.block.add("reshape", operands, result)
        long_axes = (axis for axis, n in enumerate(result.shape) if n != 1)
        return self._view(op, x, [Along(None if n == 1 else next(long_axes)) for n in x.shape])

    def read_concatenate(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        axis, start, places = op.attributes["dimension"].value, 0, []
        for operand in operands:
            places.append(whole(len(operand.shape)))
            places[-1][axis] = Along(axis, start)
            start += operand.shape[axis]
        return self._add("assemble", op, operands, places=places)

    def read_pad(self, op: Any, operands: list[Value]) -> Value:
        (x, filler), result = operands, self.new(op.result)
        kept, sizes, place = [], [], []
        settings = zip(
            x.shape, result.shape, *(_ints(op, n) for n in ("edge_padding_low", "interior_padding"))
        )
        for axis, (count, length, low, gap) in enumerate(settings):
            step = gap + 1
            first, stop = max(0, -(low // step)), min(count, -((low - length) // step))
            kept.append(Along(axis, first))
            sizes.append(max(0, stop - first))
            place.append(Along(axis, low + first * step, step))
        background = self.block.spread(filler, result.shape)
        if not all(sizes):
            return background
        inside = x if tuple(sizes) == x.shape else self.block.view(x, sizes, kept)
        return self.block.add(
            "assemble", [background, inside], result, places=[whole(len(sizes)), place]
        )

    def read_dot_general(self, op: Any, operands: list[Value]) -> Value:
        """As the sum, over its leading axes, of a product that is never stored."""
        if "algorithm" in op.attributes:
            raise Unsupported("it asks for a certain algorithm for a product")
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        batches = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        result, count = self.new(op.result), len(summed[0])
        shape = (*(operands[0].shape[axis] for axis in summed[0]), *result.shape)
        own_axes = iter(range(count + len(batches[0]), len(shape)))
        factors = []
        for x, shared in zip(operands, ([*s, *b] for s, b in zip(summed, batches))):
            if x.dtype != result.dtype:
                x = self.block.add("convert", [x], Value(x.shape, result.dtype))
            axes = [shared.index(a) if a in shared else next(own_axes) for a in range(len(x.shape))]
            factors.append((x, axes))

        def product(order: Sequence[int]) -> Value:
            order = [*range(count), *(count + axis for axis in order)]
            sizes, marks = [shape[axis] for axis in order], {"is_deferred": True} if count else {}
            views = [
                self.block.view(x, sizes, (Along(order.index(a)) for a in axes), **marks)
                for x, axes in factors
            ]
            terms = self.block.add("multiply", views, views[0].like(), **marks)
            return self.block.sum(terms, range(count)) if count else terms

        result = product(range(len(result.shape)))
        self.products[result] = self.block, product
        return result

    def read_reduce(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        results = self._add("reduce", op, operands, axes=tuple(sorted(_ints(op, "dimensions"))))
        added = self.block.ops[-1]
        [combine] = added.blocks
        names = [step.name for step in combine.ops]
        _check_combination(combine)
        # Every accumulator starts from the initial value.
        if any(
            n in _NEUTRAL and self.numbers.get(x) != _NEUTRAL[n]
            for n, x in zip(names, operands[len(results) :])
        ):
            raise Unsupported("it reduces from an initial value that is not neutral")
        added.attributes["is_sum"] = names == ["add"] and len(set(combine.ops[0].operands)) == 2
        return results

    def read_gather(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
        return self._add("gather", op, operands, **_indexing(numbers, _GATHER, operands))

    def read_scatter(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        if len(operands) != 3:
            raise Unsupported("it scatters into several arrays at once")
        numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        results = self._add("scatter", op, operands, **_indexing(numbers, _SCATTER, operands))
        _check_combination(self.block.ops[-1].blocks[0])
        return results

    def read_case(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        return self._add("case", op, operands)

    def read_while(self, op: Any, operands: list[Value]) -> Sequence[Value]:
        """Carries only what changes. The loop reads the rest from outside."""
        source = op.regions[1].blocks[0]
        returned = source.operations[len(source.operations) - 1].operands
        changes = [new != old for new, old in zip(returned, source.arguments)]
        given = [x.like() if changing else x for x, changing in zip(operands, changes)]
        test, body = (self.region(region, given) for region in op.regions)

        def changing(values: Sequence[Value]) -> list[Value]:
            return [value for value, flag in zip(values, changes) if flag]

        test.parameters = body.parameters = changing(given)
        body.results = changing(body.results)
        results = [x.like() if flag else x for x, flag in zip(operands, changes)]
        attributes = {"trips": self._trips(test, changing(operands))}
        self.block.ops.append(
            Op("while", changing(operands), changing(results), attributes, [test, body])
        )
        return results

    def _trips(self, test: Block, start: list[Value]) -> int | None:
        """How often a loop runs if it counts in ones, as `scan` does. It serves estimates alone."""
        if not test.ops or test.ops[-1].name != "lt":
            return None
        counter, limit = test.ops[-1].operands
        first = self.numbers.get(dict(zip(test.parameters, start)).get(counter, limit))
        last = self.numbers.get(limit)
        is_counted = counter in test.parameters and isinstance(first, int) and isinstance(last, int)
        return max(0, last - first) if is_counted else None  # type: ignore[operator]


def _parse_type(kind: Any) -> tuple[tuple[int, ...], np.dtype]:
    if not isinstance(kind, ir.RankedTensorType) or str(kind.element_type) not in _DTYPES:
        raise Unsupported(f"the compiler has no type `{getattr(kind, 'element_type', kind)}`")
    return tuple(kind.shape), np.dtype(_DTYPES[str(kind.element_type)])


def _ints(op: Any, name: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def _numbers(op: Any, dtype: np.dtype) -> np.ndarray:
    """A constant's elements in a row, or the one that they all are."""
    if dtype.kind != "c":
        dense = ir.DenseElementsAttr(op.attributes["value"])
        array = np.asarray(dense)
        return np.array(array.flat[: 1 if dense.is_splat else None], dtype)
    # MLIR's bindings can't hand over complex numbers. It prints them exactly, in three ways.
    text = op.get_asm(use_local_scope=True).partition("dense<")[2].partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    half = np.finfo(dtype).dtype
    halves = [
        np.array(int(word, 16), f"u{half.itemsize}").view(half) if "x" in word else float(word)
        for word in re.findall(r"[\w.+-]+", text)
    ]
    return np.array(halves, half).view(dtype)


def _check_combination(block: Block) -> None:
    if not all(op.is_elementwise or op.name == "constant" for op in block.ops):
        raise Unsupported("it reduces or scatters with a function that is not elementwise")


def _indexing(numbers: Any, names: Sequence[str], operands: list[Value]) -> dict[str, Any]:
    """The one description of a gather or a scatter. "Slices" are its result, or its updates.

    `window` maps axes of the operand to those of the slices. `batch` maps axes of the indices to
    those of the slices, `paired` axes of the operand to those of the indices. `indexed` has the
    operand's axis for each entry of an index, and `index_axis` is where the entries lie, if any.
    """
    window, dropped, batching, index_batching, indexed, index_axis = (
        getattr(numbers, n) for n in names
    )
    operand, indices = operands[:2]
    if not operand.size:
        raise Unsupported("it indexes an array with no elements")
    kept = [a for a in range(len(operand.shape)) if a not in (*dropped, *batching)]
    index_axes = [a for a in range(len(indices.shape)) if a != index_axis]
    batch = [a for a in range(len(window) + len(index_axes)) if a not in window]
    return {
        "window": dict(zip(kept, window)),
        "batch": dict(zip(index_axes, batch)),
        "paired": dict(zip(batching, index_batching)),
        "indexed": list(indexed),
        "index_axis": index_axis if index_axis < len(indices.shape) else None,
    }
