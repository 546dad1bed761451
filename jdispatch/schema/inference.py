"""Infers a schema from a function's annotations and defaults."""

import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import numbers
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdispatch.errors import SchemaError
from jdispatch.schema.convert import Mismatch, converter
from jdispatch.schema.dtypes import TENSOR_NAMES
from jdispatch.schema.literals import format_literal
from jdispatch.schema.messages import describe
from jdispatch.schema.model import Schema
from jdispatch.schema.parser import parse_schema
from jdispatch.schema.types import Type, kind_name, required

_PLAIN = {
    **{cls: cls.__name__ for cls in (int, float, complex, bool, str, types.NoneType)},
    **dict.fromkeys((jax.Array, np.ndarray), "Tensor"),
    **dict.fromkeys((numbers.Number, numbers.Real, np.number), "Scalar"),
    **dict.fromkeys((Any, object), "Any"),
    np.bool_: "bool",
    np.dtype: "ScalarType",
    jax.Ref: "Tensor!",
    jax.Device: "Device",
}
_ALIASES = ((jax.typing.ArrayLike, jax.Array), (jax.typing.DTypeLike, np.dtype))
_SEQUENCES = (list, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_NUMBERS = {"bool", "int", "float", "complex", "Scalar"}
_SUPPORTED = (
    'Use `jax.Array`, `Float[Array, "..."]`, `int`, `float`, `bool`, `str`, `np.dtype`, an '
    "`Enum`, a registered class, `X | None`, `list[X]`, `tuple[X, Y]`, `dict[str, X]`, "
    "or `Any` for a pytree"
)


class _Unsupported(Exception):
    """Says why an annotation has no schema type."""


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields")


def _is_tensor(text: str) -> bool:
    return text.partition("<")[0] in TENSOR_NAMES and text.endswith((">", "Tensor"))


def _has_enum(type_: Type) -> bool:
    return any(kind_name(part) == "AnyEnumType" for part in type_.walk())


def _jaxtyping(hint: Any) -> str:
    dtypes = hint.dtype.__name__
    if dtypes not in TENSOR_NAMES and dtypes != "Shaped":
        raise _Unsupported(f"jaxtyping's `{dtypes}` is not a dtype that schemas have")
    text = f"{'Tensor' if dtypes == 'Shaped' else dtypes}<{hint.dim_str}>"
    return f"{text}!" if hint.array_type is jax.Ref else text


def _union(members: tuple[Any, ...], owner: type | None) -> str:
    hints = [member for member in members if member is not types.NoneType]
    for alias, meaning in _ALIASES:  # A union has its members flattened, so find these by theirs.
        parts = typing.get_args(alias)
        if all(part in hints for part in parts):
            hints = [meaning, *(hint for hint in hints if hint not in parts)]
    texts = list(dict.fromkeys(_type_text(hint, owner) for hint in hints or members))
    tensors = [text for text in texts if _is_tensor(text)]
    if tensors:
        others = [text for text in texts if text not in tensors and text not in _NUMBERS]
        texts = [tensors[0] if len(tensors) == 1 else "Tensor", *others]
    text = texts[0] if len(texts) == 1 else f"Union({', '.join(texts)})"
    return f"{text.removesuffix('?')}?" if types.NoneType in members else text


def _type_text(hint: Any, owner: type | None) -> str:
    hint = owner if owner and hint is typing.Self else hint
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    for key, text in _PLAIN.items():
        if key is hint or key is origin:
            return text
    if origin in (typing.Union, types.UnionType):
        return _union(parts, owner)
    if origin is typing.Literal:
        return _union(tuple(map(type, parts)), owner)
    if parts and (origin in _SEQUENCES or (origin is tuple and parts[-1] is ...)):
        return f"{_type_text(parts[0], owner)}[]"
    if origin is tuple:
        return f"({', '.join(_type_text(part, owner) for part in parts)})"
    if origin in _MAPPINGS and len(parts) == 2:
        return f"Dict({_type_text(parts[0], owner)}, {_type_text(parts[1], owner)})"
    if hasattr(origin or hint, "__jdispatch_class__"):
        return (origin or hint).__jdispatch_class__
    if isinstance(hint, enum.EnumType):
        return "AnyEnumType"
    if hasattr(hint, "dim_str"):
        return _jaxtyping(hint)
    if type(origin or hint).__name__ == "TypeAliasType":
        return _type_text((origin or hint).__value__, owner)
    if isinstance(hint, typing.NewType):
        return _type_text(hint.__supertype__, owner)
    is_pytree = _is_named_tuple(hint) or getattr(hint, "__name__", "").startswith("PyTree")
    if is_pytree or isinstance(hint, typing.TypeVar):
        return "Any"
    name = hint.__name__ if isinstance(hint, type) else repr(hint)
    raise _Unsupported(f"`{name}` has no schema type. {_SUPPORTED}")


def _enclosing_names(fn: Any) -> dict[str, Any]:
    """The locals of the scopes around `fn`: those that it keeps, and all of any still running."""
    names: dict[str, Any] = {}
    if not inspect.isfunction(fn):
        return names
    code, frame = fn.__code__, inspect.currentframe()
    for name, cell in zip(code.co_freevars, fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            names, code = {**frame.f_locals, **names}, frame.f_code
        frame = frame.f_back
    return names


class _Reader:
    """Turns one function's annotations into schema text."""

    def __init__(self, name: str, fn: Callable[..., Any], owner: type | None) -> None:
        self._name, self._fn, self._owner = name, inspect.unwrap(fn), owner
        self._locals: dict[str, Any] | None = None

    def error(self, text: str) -> SchemaError:
        return SchemaError(f"{self._name}: can't infer a schema: {text}")

    def resolve(self, hint: Any, label: str, module: str = "") -> Any:
        """`hint` with its strings evaluated in the function's scope, or in that of `module`."""
        if hint is inspect.Parameter.empty:
            raise self.error(f"{label} has no annotation; add one, or write the schema out")
        if isinstance(hint, type):
            return hint
        if self._locals is None:
            self._locals = _enclosing_names(self._fn)
            if self._owner:
                self._locals[self._owner.__name__] = self._owner
        holder = types.SimpleNamespace(__annotations__={"hint": hint})
        scope = getattr(self._fn, "__globals__", {})
        if module in sys.modules:
            scope = scope | vars(sys.modules[module])
        try:
            return typing.get_type_hints(holder, scope, self._locals)["hint"]
        except (NameError, AttributeError, SyntaxError, TypeError, ValueError) as error:
            raise self.error(
                f"the annotation {hint!r} of {label} can't be evaluated: {error}. Its names must "
                "exist when the operator is defined, not only under `TYPE_CHECKING`"
            ) from error

    def type_text(self, hint: Any, label: str, module: str = "") -> str:
        try:
            return _type_text(self.resolve(hint, label, module), self._owner)
        except _Unsupported as error:
            raise self.error(f"{label}: {error}") from None

    def argument(self, parameter: inspect.Parameter) -> str:
        label = f"`{parameter.name}`"
        text = f"{self.type_text(parameter.annotation, label)} {parameter.name}"
        default = parameter.default
        if default is parameter.empty:
            return text
        if default is None:
            return f"{text}=None"
        if text.startswith("Tensor "):  # Only a tensor with a shape can default to a number.
            text = f"Tensor<...> {parameter.name}"
        type_ = parse_schema(f"f({text}) -> ()").arguments[0].type
        try:
            value = converter(type_)(default)
            return text if _has_enum(type_) else f"{text}={format_literal(value, type_)}"
        except (Mismatch, ValueError) as error:
            why = error if isinstance(error, ValueError) else f"it is not a `{type_}`"
            raise self.error(f"{label} has the default {describe(default)}, but {why}") from None

    def returns(self, annotation: Any) -> str:
        label = "the result"
        hint = self.resolve(annotation, label)
        if hint is types.NoneType:
            return "()"
        if _is_named_tuple(hint):
            hints = inspect.get_annotations(hint)
            fields = {
                name: self.type_text(
                    hints.get(name, inspect.Parameter.empty), f"result `{name}`", hint.__module__
                )
                for name in hint._fields
            }
            if len(fields) != 1:
                return f"({', '.join(f'{text} {name}' for name, text in fields.items())})"
            return f"(({next(iter(fields.values()))}))"
        text = self.type_text(hint, label)
        # A tuple is several returns, but one of length 1 has to stay a tuple.
        is_single = typing.get_origin(hint) is tuple and len(typing.get_args(hint)) == 1
        return f"({text})" if is_single else text


def schema_from_function(
    name: str,
    fn: Callable[..., Any],
    *,
    signature: inspect.Signature | None = None,
    owner: type | None = None,
) -> Schema:
    """The schema that `fn`'s annotations and defaults spell, under `name`.

    `signature` stands in for `fn`'s own. `owner` is a method's class: its name and `Self` mean it,
    and what a schema can't spell is `Any` and not an error.
    """
    reader = _Reader(name, fn, owner)
    try:
        signature = signature or inspect.signature(fn)
    except (TypeError, ValueError):
        raise reader.error(f"{describe(fn)} has no signature; write the schema out") from None

    def spell(read: Callable[[Any], str], source: Any, otherwise: str) -> str:
        try:
            return read(source)
        except SchemaError:
            if owner is None:
                raise
            return otherwise

    parts, extras, keywords = [], [], False
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            raise reader.error(f"a schema has no `**{parameter.name}`; name each keyword")
        if parameter.kind is parameter.VAR_POSITIONAL:
            extras.append("...")
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not keywords:
            keywords = True
            parts.append("*")
        parts.append(spell(reader.argument, parameter, f"Any {parameter.name}"))
    returns = spell(reader.returns, signature.return_annotation, "Any")
    schema = parse_schema(f"{name}({', '.join(parts + extras)}) -> {returns}")
    # The default of an `Any` or an enum is the function's own object, and not its spelling.
    arguments = tuple(
        dataclasses.replace(argument, default=signature.parameters[argument.name].default)
        if kind_name(required(argument.type)) == "Any" or _has_enum(argument.type)
        else argument
        for argument in schema.arguments
    )
    return dataclasses.replace(schema, arguments=arguments)
