"""Checks one call's shapes and dtypes against the schema, and works out those of its results."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jdispatch.errors import ShapeError
from jdispatch.schema.binding import explain_mismatch
from jdispatch.schema.convert import ClassResolver, Mismatch, converter
from jdispatch.schema.dims import Arithmetic, Axis, Dim, Run, evaluate, names_in
from jdispatch.schema.dtypes import DTYPES, admit, declared, default_dtype, dtype_of, promote
from jdispatch.schema.messages import describe, format_shape, message
from jdispatch.schema.model import Schema
from jdispatch.schema.types import (
    DictType,
    ListType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    kind_name,
    required,
)

_Shape = tuple[Any, ...]


class _Leaf(NamedTuple):
    """One array of a call, with what messages call it."""

    label: str
    type: TensorType
    value: Any


def _leaves(name: str, type_: Type, value: Any) -> Iterator[tuple[str, TensorType, Any]]:
    if isinstance(type_, TensorType):
        yield name, type_, value
    elif value is None:
        return
    elif isinstance(type_, OptionalType):
        yield from _leaves(name, type_.element, value)
    elif isinstance(type_, ListType | DictType):
        for key, item in value.items() if isinstance(type_, DictType) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", type_.element, item)
    elif isinstance(type_, TupleType):
        for index, (element, item) in enumerate(zip(type_.elements, value)):
            yield from _leaves(f"{name}[{index}]", element, item)


def _shape(value: Any) -> _Shape:
    return tuple(getattr(value, "shape", ()))


def _struct(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(_shape(value), dtype_of(value)[0])


def _broadcast(a: _Shape, b: _Shape) -> _Shape | None:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in pairs)


class _Sizes:
    """What the names in a schema's shapes stand for in one call. A run's name keeps its `*`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.values: dict[str, Any] = {}
        self.origins: dict[str, _Leaf | str] = {}

    def copy(self) -> "_Sizes":
        other = _Sizes(self.schema)
        other.values, other.origins = dict(self.values), dict(self.origins)
        return other

    def learn(self, name: str, value: Any, origin: _Leaf | str) -> None:
        self.values[name], self.origins[name] = value, origin

    def error(self, leaf: _Leaf, need: str) -> ShapeError:
        text = f"{leaf.label} is {describe(_struct(leaf.value))}, but `{leaf.type}` needs {need}"
        return ShapeError(message(self.schema, text))

    def cite(self, name: str) -> str:
        """A name with its value and where that came from."""
        value, origin = self.values[name], self.origins[name]
        if isinstance(origin, _Leaf):
            origin = f"{origin.label}, {describe(_struct(origin.value))}"
        return f"{name} = {format_shape(value) if name[0] == '*' else value} (from {origin})"

    def explain(self, size: Arithmetic) -> str:
        names = [name for name in dict.fromkeys(names_in(size)) if name in self.values]
        return " and ".join(map(self.cite, names)) or "its numbers"

    def compute(self, axis: Axis) -> Any:
        """The size of `axis`, or None if it is not known."""
        size = axis.size
        try:
            value = evaluate(size, self.values)
        except ZeroDivisionError:
            problem = "divides by zero"
        else:
            if not isinstance(value, int) or value >= 0:
                return value
            problem = f"would have the size {value}"
        cause = self.explain(size) if isinstance(size, Arithmetic) else self.cite(str(size))
        raise ShapeError(message(self.schema, f"the axis `{size}` {problem}, with {cause}"))

    def match(self, leaves: Iterable[_Leaf]) -> None:
        """Learns names from the leaves, and checks the leaves against what is known."""
        # Exact axes go first, then broadcastable ones, then arithmetic, so order does not matter.
        loose: list[tuple[_Leaf, Any, Any]] = []
        computed = []
        for leaf in leaves:
            for dim, size in self._pair(leaf):
                if isinstance(dim, Axis) and not isinstance(dim.size, str):
                    computed.append((leaf, dim, size))
                elif dim.broadcast:
                    loose.append((leaf, dim, size))
                else:
                    self._match_exact(leaf, dim, size)
        fixed = set(self.values) if loose else set()
        for leaf, dim, size in loose:
            self._match_loose(leaf, dim, size, fixed)
        for leaf, dim, size in computed:
            self._match_computed(leaf, dim, size)

    def _pair(self, leaf: _Leaf) -> Iterable[tuple[Dim, Any]]:
        """Each declared axis with its size, and the run with its shape."""
        dims, shape = leaf.type.dims, _shape(leaf.value)
        if dims is None:
            return ()
        for start, dim in enumerate(dims):
            if isinstance(dim, Run):
                stop = len(shape) - (len(dims) - start - 1)
                if stop < start:
                    raise self.error(leaf, f"at least {_axes(len(dims) - 1)}")
                return zip(dims, (*shape[:start], shape[start:stop], *shape[stop:]))
        if len(shape) != len(dims):
            raise self.error(leaf, _axes(len(dims)))
        return zip(dims, shape)

    def _match_exact(self, leaf: _Leaf, dim: Dim, size: Any) -> None:
        name = _key(dim)
        if name not in self.values:
            if name:
                self.learn(name, size, leaf)
        elif self.values[name] != size:
            raise self.error(leaf, self.cite(name))

    def _match_loose(self, leaf: _Leaf, dim: Dim, size: Any, fixed: set[str]) -> None:
        name = _key(dim)
        if name not in self.values:
            return self.learn(name, size, leaf)
        known = self.values[name]
        if isinstance(dim, Run):
            joined = _broadcast(known, size)
        else:
            joined = (_broadcast((known,), (size,)) or (None,))[0]
        if joined is None or (name in fixed and joined != known):
            how = "to" if name in fixed else "with"
            raise self.error(leaf, f"`{dim}` to broadcast {how} {self.cite(name)}")
        if joined != known:
            self.learn(name, joined, leaf if joined == size else f"broadcasting up to {leaf.label}")

    def _match_computed(self, leaf: _Leaf, axis: Axis, size: Any) -> None:
        wanted = self.compute(axis)
        if wanted is None or wanted == size or (axis.broadcast and size == 1):
            return
        if isinstance(axis.size, Arithmetic):
            raise self.error(leaf, f"{axis.size} = {wanted}, with {self.explain(axis.size)}")
        raise self.error(leaf, f"the size {wanted} where it has {size}")

    def shape(self, dims: Sequence[Dim]) -> _Shape | None:
        """The one shape that `dims` allows, or None."""
        shape: list[Any] = []
        for dim in dims:
            size = self.values.get(_key(dim)) if isinstance(dim, Run) else self.compute(dim)
            if size is None or dim.broadcast:
                return None
            shape += size if isinstance(dim, Run) else [size]
        if any(isinstance(size, int) and size < 0 for size in shape):
            text = f"a result would have the shape {format_shape(shape)}"
            raise ShapeError(message(self.schema, text))
        return tuple(shape)


def _key(dim: Dim) -> str:
    if isinstance(dim, Run):
        return f"*{dim.name}" if dim.name else ""
    return str(dim.size)


def _axes(count: int) -> str:
    return f"{count} {'axis' if count == 1 else 'axes'}"


class Shapes:
    """The shapes and dtypes of one call. Making one checks the bound `values`."""

    def __init__(self, schema: Schema, values: Sequence[Any]) -> None:
        self._schema, self._values = schema, values
        self._sizes = sizes = _Sizes(schema)
        # For each family, the dtypes of the arguments declared with it, and whether each is weak.
        self._dtypes: dict[str, dict[tuple[Any, bool], _Leaf]] = {}
        if not schema.has_shapes:
            return
        leaves = []
        for argument, value in zip(schema.arguments, values):
            type_ = required(argument.type)
            if value is None:
                continue
            if kind_name(type_) == "int":
                sizes.learn(argument.name, value, "the argument")
            elif isinstance(type_, ListType) and kind_name(type_.element) == "int":
                sizes.learn(f"*{argument.name}", tuple(value), "the argument")
            else:
                found = _leaves(argument.name, type_, value)
                leaves += [_Leaf(f"`{name}`", tensor, item) for name, tensor, item in found]
        for leaf in leaves:
            dtype, weak = dtype_of(leaf.value)
            dtype = admit(leaf.type.dtypes, dtype, weak)
            if dtype is None:
                need = f"{_dtype_words(leaf.type)}; convert it with `.astype`"
                raise sizes.error(leaf, need)
            self._dtypes.setdefault(leaf.type.dtypes, {}).setdefault((dtype, weak), leaf)
        sizes.match(leaves)

    def results(self, guess: bool = False) -> tuple[Any, ...]:
        """For each functional return, its `ShapeDtypeStruct` or a tuple of them; None if open.

        The schema leaves the dtype open for `Tensor<n>`, and for a family that no argument has.
        With `guess`, for when nothing else can tell, the first is the promotion of the `Tensor`
        arguments (or else of all) and the second is the family's default.
        """
        written = {position: index for index, position in self._schema.written.items()}
        return tuple(
            self._written(written[i]) if i in written else self._result(result.type, guess)
            for i, result in enumerate(self._schema.functional_returns)
        )

    def _written(self, index: int) -> Any:
        value = self._values[index]
        if self._schema.arguments[index].tensor_type is None:
            return None
        return jax.tree.map(_struct, tuple(value) if isinstance(value, list) else value)

    def _result(self, type_: Type, guess: bool) -> Any:
        if isinstance(type_, TupleType):
            items = tuple(self._result(element, guess) for element in type_.elements)
            return None if any(item is None for item in items) else items
        if not isinstance(type_, TensorType) or type_.dims is None:
            return None
        shape, dtype = self._sizes.shape(type_.dims), self._dtype(type_.dtypes, guess)
        return None if shape is None or dtype is None else jax.ShapeDtypeStruct(shape, dtype)

    def _dtype(self, name: str, guess: bool = False) -> Any:
        if name in DTYPES:
            return next(iter(self._dtypes.get(name, ())), [declared(DTYPES[name])])[0]
        members = self._dtypes.get(name)
        if name == "Tensor":
            if not guess:
                return None
            members = members or {k: v for each in self._dtypes.values() for k, v in each.items()}
        if not members:
            return default_dtype(name) if guess and name != "Tensor" else None
        if len(members) == 1:
            return next(iter(members))[0]
        try:
            return promote(members)
        except ValueError as error:
            found = " and ".join(f"{leaf.label} ({d})" for (d, _), leaf in members.items())
            text = f"JAX does not promote {found} to one dtype; convert them with `.astype`"
            raise ShapeError(message(self._schema, text)) from error

    def check_results(
        self, results: Sequence[Any], source: str, resolve_class: ClassResolver | None = None
    ) -> None:
        """Raises unless `results`, which `source` gave, are what the schema declares.

        Results of a class type are checked only with `resolve_class`.
        """
        schema, returns = self._schema, self._schema.functional_returns
        if schema.is_varret:
            return
        if len(results) != len(returns):
            text = f"{source} gave {len(results)} results, but the schema needs {len(returns)}"
            raise ShapeError(message(schema, text))
        written = {position: index for index, position in schema.written.items()}
        leaves = []
        for position, (returned, result) in enumerate(zip(returns, results)):
            name = f"result {position}" if len(returns) > 1 else "the result"
            name = f"result `{returned.name}`" if returned.name else name
            try:
                result = converter(returned.type, resolve_class)(result)
            except Mismatch as mismatch:
                # The usual hints speak to a caller.
                mismatch.hint = "is a `return` missing?" if result is None else ""
                if isinstance(result, tuple) and isinstance(returned.type, TensorType):
                    mismatch.hint = "declare several results as `-> (Tensor, Tensor)`"
                text = explain_mismatch(f"{name} of {source}", returned, mismatch)
                raise ShapeError(message(schema, text)) from None
            if position in written:
                self._check_written(written[position], result, source)
            elif schema.has_shapes:
                found = _leaves(name, returned.type, result)
                leaves += [_Leaf(f"{path} of {source}", t, item) for path, t, item in found]
        for leaf in leaves:
            self._check_result_dtype(leaf)
        self._sizes.copy().match(leaves)

    def _check_written(self, index: int, result: Any, source: str) -> None:
        argument, value = self._schema.arguments[index], self._values[index]
        if argument.tensor_type is None:
            return
        old, new = (
            {name: _struct(item) for name, _, item in _leaves("", argument.type, side)}
            for side in (value, result)
        )
        if old != new:
            text = (
                f"{source} gave {describe(result)} as the new value of `{argument.name}`, "
                f"which is {describe(value)}; a write keeps shape and dtype"
            )
            raise ShapeError(message(self._schema, text))

    def _check_result_dtype(self, leaf: _Leaf) -> None:
        name, (dtype, _) = leaf.type.dtypes, dtype_of(leaf.value)
        wanted = self._dtype(name)
        if wanted is None:
            if admit(name, dtype, weak=False) is None:
                raise self._sizes.error(leaf, _dtype_words(leaf.type))
        elif dtype != wanted:
            why = "" if name in DTYPES else f", the promotion of the `{name}` arguments"
            raise self._sizes.error(leaf, f"{wanted}{why}")


_FAMILY_WORDS = {
    "Float": "a floating-point dtype",
    "Int": "a signed integer dtype",
    "UInt": "an unsigned integer dtype",
    "Integer": "an integer dtype",
    "Complex": "a complex dtype",
    "Inexact": "a floating-point or complex dtype",
    "Real": "an integer or floating-point dtype",
    "Num": "an integer, floating-point or complex dtype",
    "Key": "keys from `jax.random.key`",
}


def _dtype_words(type_: TensorType) -> str:
    return _FAMILY_WORDS.get(type_.dtypes) or str(declared(DTYPES[type_.dtypes]))
