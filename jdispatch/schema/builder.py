"""Builds a schema from the grammar's rules as the parser reduces them."""

from __future__ import annotations

import dataclasses
import difflib
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from jdispatch.schema import literals
from jdispatch.schema.convert import Mismatch, converter
from jdispatch.schema.dims import Arithmetic, Axis, Dim, Run, Size, names_in
from jdispatch.schema.dtypes import TENSOR_NAMES
from jdispatch.schema.model import Argument, Schema
from jdispatch.schema.types import (
    OPAQUE_TYPES,
    STATIC_TYPES,
    Alias,
    ClassType,
    DictType,
    HandleType,
    ListType,
    NamedType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    UnionType,
    innermost,
    kind_name,
    required,
)

if TYPE_CHECKING:
    from lark import Token

MAX_DEPTH = 32
TOO_DEEP = f"this is nested more than {MAX_DEPTH} levels deep"

_TYPES: dict[str, Type] = {
    **{name: TensorType(name) for name in sorted(TENSOR_NAMES)},
    **{name: NamedType(name) for name in ("Scalar", *STATIC_TYPES, *sorted(OPAQUE_TYPES))},
    "Shaped": TensorType(),
    "None": NamedType("NoneType"),
}
# What people write out of habit from C++ and Python, under the type that they mean.
_HABITS = {
    "float": "double float32_t float64_t",
    "int": "int64_t int32_t size_t long short unsigned integer",
    "str": "string string_view char",
    "bool": "boolean",
    "Scalar": "number scalar_t",
    "ScalarType": "dtype",
    "Tensor": "array ndarray const",
    "Tensor[]": "tensorlist",
    "int[]": "intarrayref intlist",
    "T[]": "list vector sequence arrayref",
    "T?": "optional",
    "(A, B)": "tuple",
    "Dict(K, V)": "dict",
    "Union(A, B)": "union",
    "Any": "object",
    "()": "void",
}
_INSTEAD = {name.lower(): name for name in _TYPES} | {
    habit: name for name, habits in _HABITS.items() for habit in habits.split()
}
_PYTHON_MODULES = ("jax", "jnp", "np", "numpy", "torch")


class Fault(Exception):
    """What is wrong with a schema, and at which character."""

    def __init__(self, text: str, place: Token | int) -> None:
        self.text = text
        self.position = place if isinstance(place, int) else place.start_pos or 0


class _Field(NamedTuple):
    type: Type | _Group
    name: Token | None


class _Group(NamedTuple):
    """Fields in parentheses: a tuple type, unless they turn out to be the returns."""

    opening: Token
    fields: list[_Field]


class _Items(NamedTuple):
    opening: Token
    values: list[Any]


def _depth(node: Type | Size) -> int:
    if isinstance(node, Arithmetic):
        return 1 + max(_depth(node.left), _depth(node.right))
    return 1 + max(map(_depth, node.children), default=-1) if isinstance(node, Type) else 0


def _shallow(node: Any, place: Token) -> Any:
    if _depth(node) > MAX_DEPTH:
        raise Fault(TOO_DEEP, place)
    return node


def _identifier(token: Token) -> str:
    if not token.isidentifier():
        raise Fault(f"`{token}` is not a name", token)
    return token.value


def _unnamed(fields: list[_Field]) -> tuple[Type, ...]:
    for field in fields:
        if field.name:
            raise Fault("only arguments and returns have names", field.name)
    return tuple(_type(field.type) for field in fields)


def _type(node: Type | _Group) -> Type:
    if isinstance(node, _Group):
        return _shallow(TupleType(_unnamed(node.fields)), node.opening)
    return node


def _unknown_type(token: Token) -> Type:
    """A class or a type variable, unless it looks like a slip for something else."""
    name = token.value
    if "." in name and "::" not in name and name.partition(".")[0] not in _PYTHON_MODULES:
        return ClassType(name)
    if re.fullmatch(r"[a-z]([0-9]*|[A-Z]\w*)", name):
        return NamedType(name)
    last = re.split(r"\.|::", name)[-1].lower()
    near = [last] if last in _INSTEAD else difflib.get_close_matches(last[:40], _INSTEAD, 1, 0.65)
    if near:
        raise Fault(f"unknown type `{name}`; use `{_INSTEAD[near[0]]}`", token)
    if name[0].islower() and name.isidentifier():
        return NamedType(name)
    raise Fault(
        f"unknown type `{name}`; the usual ones are `Tensor`, `Float<...>`, `Scalar`, `int`, "
        "`float`, `bool` and `str`, and a class is written `namespace.Name`",
        token,
    )


def _literal(node: Token | _Items, type_: Type) -> Any:
    if isinstance(node, _Items):
        return [_literal(v, literals.element_type(type_, i)) for i, v in enumerate(node.values)]
    try:
        if node.type == "STRING":
            return literals.read_string(node.value)
        read = literals.read_number if node.type == "NUMBER" else literals.read_word
        return read(node.value, kind_name(innermost(type_)))
    except ValueError as error:
        raise Fault(str(error), node) from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _with_default(name: str, type_: Type, node: Token | _Items) -> Argument:
    value = _literal(node, type_)
    place = node.opening if isinstance(node, _Items) else node
    tensor = required(type_)
    if value is not None and isinstance(tensor, TensorType) and tensor.dims is None:
        raise Fault(
            f"`{tensor}` is an array, whose default can only be None; for a number, use `int`, "
            "`float`, `bool` or `Scalar`",
            place,
        )
    try:
        convert = converter(type_, resolve_class=lambda name: None)  # No literal is an instance.
        return Argument(name, type_, default=_frozen(convert(value)))
    except Mismatch:
        if value is None:  # PyTorch takes `Tensor bias=None`, and means this.
            return Argument(name, _shallow(OptionalType(type_), place), default=None)
        raise Fault(f"the default of `{name}` is not a `{type_}`", place) from None


def _annotate(node: Type | _Group, alias: Alias, place: Token) -> Type:
    type_ = _type(node)
    if type_.alias:
        raise Fault("this type has an alias annotation already", place)
    return dataclasses.replace(type_, alias=alias)


class Builder:
    """A method for each rule of the grammar, which gets the rule's children."""

    def start(self, children: list[Any]) -> Schema:
        operator, *parameters, result = children
        name, _, overload = "".join(operator.split()).partition(".")
        if overload == "default":
            raise Fault(
                "an overload can't be named `default`, which stands for the one with no name",
                operator.start_pos + operator.rindex(overload),
            )
        arguments, star, ellipsis = [], None, None
        for parameter in parameters:
            if ellipsis:
                raise Fault("`...` must come last", ellipsis)
            if isinstance(parameter, Argument):
                if star:
                    parameter = dataclasses.replace(parameter, kwarg_only=True)
                arguments.append(parameter)
            elif parameter == "...":
                ellipsis = parameter
            elif star:
                raise Fault("there can be only one `*`", parameter)
            else:
                star = parameter
        is_varret = not isinstance(result, _Field)
        returns = () if is_varret else self._returns(result)
        return Schema(name, overload, tuple(arguments), returns, bool(ellipsis), is_varret)

    def _returns(self, result: _Field) -> tuple[Argument, ...]:
        node = result.type
        fields = node.fields if isinstance(node, _Group) and not result.name else [result]
        return tuple(Argument(_identifier(n) if n else "", _type(t)) for t, n in fields)

    def argument(self, children: list[Any]) -> Argument:
        node, token, *default = children
        name, type_ = _identifier(token), _type(node)
        return _with_default(name, type_, default[0]) if default else Argument(name, type_)

    def field(self, children: list[Any]) -> _Field:
        return _Field(children[0], children[1] if len(children) > 1 else None)

    def items(self, children: list[Any]) -> _Items:
        return _Items(children[0], children[1:])

    def named(self, children: list[Token]) -> Type:
        return _TYPES.get(children[0].value) or _unknown_type(children[0])

    def generic(self, children: list[Any]) -> Type:
        token, *fields = children
        name, types = token.rstrip("(").rstrip(), _unnamed(fields)
        if name == "Union":
            return _shallow(UnionType(types), token)
        if len(types) != (2 if name == "Dict" else 1):
            raise Fault(f"write `{name}({'K, V' if name == 'Dict' else 'T'})`", token)
        if name == "Dict":
            return _shallow(DictType(types[1], key=types[0]), token)
        return _shallow(HandleType(types[0], name), token)

    def group(self, children: list[Any]) -> _Group:
        return _Group(children[0], children[1:])

    def list_of(self, children: list[Any]) -> Type:
        node, bracket, *sizes = children
        return _shallow(ListType(_type(node), self.size(sizes) if sizes else None), bracket)

    def optional(self, children: list[Any]) -> Type:
        node, mark = children
        if isinstance(node, OptionalType):
            raise Fault("this type is optional already", mark)
        return _shallow(OptionalType(_type(node)), mark)

    def shaped(self, children: list[Any]) -> Type:
        type_, bracket, *dims = children
        if not isinstance(type_, TensorType) or type_.dims is not None:
            raise Fault("a shape follows `Tensor` or a dtype, as in `Float<n>[]`", bracket)
        if sum(isinstance(dim, Run) for dim in dims) > 1:
            raise Fault("a shape can have only one run of axes (`*name` or `...`)", bracket)
        return TensorType(type_.dtypes, tuple(dims), alias=type_.alias)

    def written(self, children: list[Any]) -> Type:
        return _annotate(children[0], Alias(is_write=True), children[1])

    def aliased(self, children: list[Any]) -> Type:
        node, bracket, before, *rest = children
        after = rest[-1] if rest and isinstance(rest[-1], tuple) else ()
        return _annotate(node, Alias(before, after, "!" in rest), bracket)

    def sets(self, children: list[Token]) -> tuple[str, ...]:
        return tuple(sorted({token.value for token in children}))

    def dim(self, children: list[Any]) -> Dim:
        *marks, last = children
        if getattr(last, "type", None) == "RUN":
            name = last.lstrip("*#")
            return Run(None) if name[0] in "._" else Run(name, "#" in last)
        if isinstance(last, str) and last.startswith("_"):
            return Axis(None)
        return Axis(last, "#" in marks)

    def axis_name(self, children: list[Token]) -> str:
        name = children[0].strip("{}")  # jaxtyping writes an argument's name in braces.
        if name[0].isdigit():
            raise Fault("braces hold the name of an `int` argument", children[0])
        return name

    def size(self, children: list[Token]) -> int:
        try:
            return literals.read_integer(children[0].value)
        except ValueError as error:
            raise Fault(str(error), children[0]) from None

    def arithmetic(self, children: list[Any]) -> Size:
        left, token, right = children
        size = _shallow(Arithmetic(token.rstrip("("), left, right), token)
        if any(name.startswith("_") for name in names_in(size)):
            raise Fault("`_` has no size to compute with; give the axis a name", token)
        return size

    def extreme(self, children: list[Any]) -> Size:
        token, left, right = children
        return self.arithmetic([left, token, right])
