"""The types of a schema's arguments and returns."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jdispatch.schema.dims import Dim


class Role(enum.Enum):
    """How a value reaches a kernel."""

    OPERAND = "operand"  # traced
    ATTRIBUTE = "attribute"  # static and hashable
    OBJECT = "object"  # a pytree: its arrays are traced and the rest is static


# The named types that hold a static value, each with the one whose values it takes.
STATIC_TYPES = {
    **{name: name for name in ("int", "float", "complex", "bool", "str", "NoneType")},
    **{name: name for name in ("ScalarType", "Device", "Layout", "MemoryFormat", "QScheme")},
    "SymInt": "int",
    "DeviceIndex": "int",
    "SymFloat": "float",
    "SymBool": "bool",
    "Dimname": "str",
}
OPAQUE_TYPES = frozenset(
    {"Any", "AnyClassType", "AnyEnumType", "Capsule", "Generator", "PyObject", "Storage", "Stream"}
)
_MAX_SPREAD = 64  # NumPy's greatest rank
_TORCH_CLASSES = "__torch__.torch.classes."


@dataclass(frozen=True)
class Alias:
    """An annotation such as `(a!)` or `(a -> *)`. A bare `!` writes and names no set."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    is_write: bool = False

    def __str__(self) -> str:
        if not self.before:
            return "!"
        after = f" -> {'|'.join(self.after)}" if self.after else ""
        return f"({'|'.join(self.before)}{'!' * self.is_write}{after})"


@dataclass(frozen=True)
class Type:
    """Base of every type. `str()` gives its schema text."""

    alias: Alias | None = field(default=None, kw_only=True)

    @property
    def children(self) -> tuple[Type, ...]:
        return ()

    @property
    def role(self) -> Role:
        return Role.OBJECT

    def walk(self) -> Iterator[Type]:
        """This type, then every type inside it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def _text(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self._text()}{self.alias or ''}"


def _common_role(types: Iterable[Type]) -> Role:
    roles = {type_.role for type_ in types} or {Role.ATTRIBUTE}
    return roles.pop() if len(roles) == 1 else Role.OBJECT


@dataclass(frozen=True)
class TensorType(Type):
    """An array. `dtypes` is "Tensor", a family or one dtype; `dims` is None if undeclared."""

    dtypes: str = "Tensor"
    dims: tuple[Dim, ...] | None = None

    @property
    def role(self) -> Role:
        return Role.OPERAND

    def _text(self) -> str:
        if self.dims is None:
            return self.dtypes
        return f"{self.dtypes}<{' '.join(map(str, self.dims))}>"


@dataclass(frozen=True)
class NamedType(Type):
    """`Scalar`, a static type such as `int`, an opaque one such as `Any`, or a type variable."""

    name: str

    @property
    def kind(self) -> str:
        """The name with synonyms merged: "int" for `SymInt`."""
        return STATIC_TYPES.get(self.name, self.name)

    @property
    def role(self) -> Role:
        if self.name == "Scalar":
            return Role.OPERAND
        return Role.ATTRIBUTE if self.name in STATIC_TYPES else Role.OBJECT

    def _text(self) -> str:
        return self.name


@dataclass(frozen=True)
class ClassType(Type):
    """A registered class. `path` is as written, with PyTorch's prefix or without."""

    path: str

    @property
    def name(self) -> str:
        return self.path.removeprefix(_TORCH_CLASSES)

    def _text(self) -> str:
        return self.path


@dataclass(frozen=True)
class _Wrapper(Type):
    element: Type

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.element,)

    @property
    def role(self) -> Role:
        return self.element.role


class OptionalType(_Wrapper):
    """`T?`."""

    def _text(self) -> str:
        return f"{self.element}?"


@dataclass(frozen=True)
class ListType(_Wrapper):
    """`T[]` or `T[2]`. As in PyTorch, the size limits nothing: it says how far a number spreads."""

    size: int | None = None

    @property
    def spreads(self) -> bool:
        return 0 < (self.size or 0) <= _MAX_SPREAD and kind_name(self.element) in ("int", "float")

    def _text(self) -> str:
        return f"{self.element}[{'' if self.size is None else self.size}]"


@dataclass(frozen=True)
class _Compound(Type):
    elements: tuple[Type, ...]

    @property
    def children(self) -> tuple[Type, ...]:
        return self.elements

    @property
    def role(self) -> Role:
        return _common_role(self.elements)

    def _text(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


class TupleType(_Compound):
    """`(A, B)`."""


class UnionType(_Compound):
    """`Union(A, B)`."""

    def _text(self) -> str:
        return f"Union{super()._text()}"


@dataclass(frozen=True)
class DictType(_Wrapper):
    """`Dict(key, element)`."""

    key: Type

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.key, self.element)

    @property
    def role(self) -> Role:
        return self.element.role if self.key.role is Role.ATTRIBUTE else Role.OBJECT

    def _text(self) -> str:
        return f"Dict({self.key}, {self.element})"


@dataclass(frozen=True)
class HandleType(_Wrapper):
    """`Future(T)`, `RRef(T)` or `Await(T)`, whose values are passed on unchecked."""

    name: str

    @property
    def role(self) -> Role:
        return Role.OBJECT

    def _text(self) -> str:
        return f"{self.name}({self.element})"


def required(type_: Type) -> Type:
    """`type_` without its `?`."""
    return type_.element if isinstance(type_, OptionalType) else type_


def kind_name(type_: Type) -> str | None:
    """The kind of a named type; None for any other."""
    return type_.kind if isinstance(type_, NamedType) else None


def innermost(type_: Type) -> Type:
    """What stands inside any `?`, `[]` and dicts."""
    while isinstance(type_, OptionalType | ListType | DictType):
        type_ = type_.element
    return type_
