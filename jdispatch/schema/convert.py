"""Checks a value against a type and puts it in canonical form."""

import enum
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.schema.distance import distance
from jdispatch.schema.dtypes import DTYPES, JAX_ARRAYS, NUMBERS, kind_of
from jdispatch.schema.types import (
    ClassType,
    DictType,
    ListType,
    NamedType,
    OptionalType,
    Role,
    TensorType,
    TupleType,
    Type,
    UnionType,
)

Converter = Callable[[Any], Any]
ClassResolver = Callable[[str], Any]  # gives what `isinstance` takes, or None

_KNOWN_DTYPES = frozenset(DTYPES.values())
_STATIC_HINT = (
    "it is static, so its value must be known while tracing. Declare it `Scalar` (or `Tensor`) "
    "to trace it, or pass a Python value, for example through `jax.jit`'s `static_argnames`"
)
_FUNCTION_HINT = (
    "this calls the operator. To give it a kernel, decorate the function with "
    "`@op.register_kernel()`, or with `@jd.op(schema)` in place of `define`"
)


class Mismatch(Exception):
    """`value` is not of its type. `path` leads to it from the whole, as "[2]" does."""

    def __init__(self, value: Any, hint: str = "") -> None:
        self.value, self.hint, self.path = value, hint, ""

    def under(self, key: Any) -> "Mismatch":
        self.path = f"[{key!r}]{self.path}"
        return self


class StaticDict(OrderedDict):
    """A dict that is an attribute. Order counts in comparisons, because a kernel can see it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(dict(self))


# Classes whose every instance is a tensor, noted as they are met: `isinstance` on JAX's is slow.
_tensor_classes: set[type] = set(NUMBERS)


def _tensor(value: Any) -> Any:
    if type(value) in _tensor_classes:
        return value
    if isinstance(value, np.ndarray | np.generic):
        if kind_of(value.dtype) == "?" and value.dtype != jax.dtypes.float0:
            raise Mismatch(value, "JAX has no arrays of this dtype")
        return value
    if isinstance(value, JAX_ARRAYS + NUMBERS) or jax.export.is_symbolic_dim(value):
        _tensor_classes.add(type(value))
        return value
    if getattr(type(value), "__jax_array__", None):  # a Flax parameter, for one
        return _tensor(value.__jax_array__())
    if inspect.isfunction(value):
        raise Mismatch(value, _FUNCTION_HINT)
    convertible = isinstance(value, list | tuple) or hasattr(value, "__array__")
    raise Mismatch(value, "convert it with `jnp.asarray`" if convertible else "")


def _scalar(value: Any) -> Any:
    if type(value) in NUMBERS:
        return value
    try:
        value = _tensor(value)
    except Mismatch:
        raise Mismatch(value) from None
    if getattr(value, "shape", ()) or isinstance(value, jax.Ref):
        raise Mismatch(value, "a `Scalar` is a number or an array with no axes")
    return value


def _concrete(value: Any, rank: int) -> Any:
    """An array of this rank as Python values; anything but an array as it is."""
    if isinstance(value, jax.core.Tracer):
        raise Mismatch(value, _STATIC_HINT)
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return value
    if value.ndim != rank or kind_of(value.dtype) == "k" or value.dtype.kind in "mM":
        raise Mismatch(value)
    return value.tolist()


def _number(wanted: type, accepted: tuple[type, ...]) -> Converter:
    def convert(value: Any) -> Any:
        if type(value) is wanted:
            return value
        number = _concrete(value, 0)
        if isinstance(number, accepted) and isinstance(number, bool) == (wanted is bool):
            try:
                return wanted(number)
            except OverflowError:
                raise Mismatch(value, "it is too large") from None
        if wanted is int and jax.export.is_symbolic_dim(value):
            return value
        raise Mismatch(value)

    return convert


def _string(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, str):
        return "".join(value)  # `str` would give an enum member's name.
    raise Mismatch(value)


def _none(value: Any) -> None:
    if value is not None:
        raise Mismatch(value)


def _dtype(value: Any) -> Any:
    # NumPy would read None as float64, and an array as its dtype.
    if isinstance(value, np.dtype | type | str):
        try:
            dtype = np.dtype(value)
        except (TypeError, ValueError, SyntaxError, DeprecationWarning):
            pass
        else:
            if dtype in _KNOWN_DTYPES:
                return dtype
    raise Mismatch(value, "pass a dtype such as `jnp.float32`")


def _device(value: Any) -> Any:
    return value if isinstance(value, jax.Device) else _string(value)


def _member(value: Any) -> enum.Enum:
    if not isinstance(value, enum.Enum):
        raise Mismatch(value, "pass a member of the enum")
    return value


def _anything(value: Any) -> Any:
    return value


_NAMED: dict[str, Converter] = {
    "Scalar": _scalar,
    "int": _number(int, (int,)),
    "float": _number(float, (int, float)),
    "complex": _number(complex, (int, float, complex)),
    "bool": _number(bool, (bool,)),
    "NoneType": _none,
    "ScalarType": _dtype,
    "Device": _device,
    "AnyEnumType": _member,
    **dict.fromkeys(("str", "Layout", "MemoryFormat", "QScheme"), _string),
}


def _convert_items(items: Iterable[tuple[Any, Converter, Any]]) -> list[Any]:
    """Converts each (key, converter, value), noting the key of one that fails."""
    converted = []
    for key, convert, value in items:
        try:
            converted.append(convert(value))
        except Mismatch as mismatch:
            raise mismatch.under(key) from None
    return converted


def _sequence(value: Any, static: bool) -> Sequence[Any]:
    items = _concrete(value, max(value.ndim, 1)) if static and hasattr(value, "ndim") else value
    if isinstance(items, str | bytes) or not isinstance(items, Sequence):
        raise Mismatch(value, "pass a list or a tuple")
    return items


def _list(type_: ListType, element: Converter) -> Converter:
    static = type_.role is Role.ATTRIBUTE
    spread = type_.size if type_.spreads else None

    def convert(value: Any) -> Any:
        if type(value) is not tuple and type(value) is not list:
            if spread and not isinstance(value, Sequence) and not getattr(value, "ndim", 0):
                return (element(value),) * spread
            value = _sequence(value, static)
        items: list[Any] = []
        try:
            for item in value:
                items.append(element(item))
        except Mismatch as mismatch:
            raise mismatch.under(len(items)) from None
        return tuple(items) if static else items

    return convert


def _tuple(elements: list[Converter], static: bool) -> Converter:
    def convert(value: Any) -> Any:
        items = _sequence(value, static)
        if len(items) != len(elements):
            raise Mismatch(value, f"it needs {len(elements)} items")
        return tuple(_convert_items(zip(range(len(items)), elements, items)))

    return convert


def _dict(key: Converter, element: Converter, static: bool) -> Converter:
    build = StaticDict if static else dict

    def convert(value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise Mismatch(value)
        try:
            keys = dict.fromkeys(map(key, value))
        except Mismatch as mismatch:
            raise Mismatch(value, f"the key {mismatch.value!r} has the wrong type") from None
        return build(zip(keys, _convert_items((k, element, v) for k, v in value.items())))

    return convert


def _union(type_: UnionType, members: list[Converter]) -> Converter:
    def convert(value: Any) -> Any:
        hint = ""
        for _, member in sorted(zip(type_.elements, members), key=lambda m: distance(m[0], value)):
            try:
                return member(value)
            except Mismatch as mismatch:
                hint = mismatch.hint if mismatch.hint is _STATIC_HINT else hint
        raise Mismatch(value, hint)

    return convert


def _instance(name: str, resolve_class: ClassResolver) -> Converter:
    def convert(value: Any) -> Any:
        cls = resolve_class(name)
        if cls is None:
            raise Mismatch(value, f"no class `{name}` is registered; use `Library.class_`")
        if not isinstance(value, cls):
            raise Mismatch(value)
        return value

    return convert


def converter(type_: Type, resolve_class: ClassResolver | None = None) -> Converter:
    """A function that returns a value in the canonical form of `type_`, or raises `Mismatch`.

    Without `resolve_class`, class types take anything.
    """
    if isinstance(type_, TensorType):
        return _tensor
    if isinstance(type_, NamedType):
        return _NAMED.get(type_.kind, _anything)
    parts = [converter(child, resolve_class) for child in type_.children]
    match type_:
        case OptionalType():
            [element] = parts
            return lambda value: None if value is None else element(value)
        case ListType():
            return _list(type_, parts[0])
        case TupleType():
            return _tuple(parts, type_.role is Role.ATTRIBUTE)
        case DictType():
            return _dict(parts[0], parts[1], type_.role is Role.ATTRIBUTE)
        case UnionType():
            return _union(type_, parts)
        case ClassType() if resolve_class:
            return _instance(type_.name, resolve_class)
    return _anything
