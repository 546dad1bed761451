"""A schema and its arguments, as immutable values."""

from __future__ import annotations

import dataclasses
import inspect
import keyword
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jdispatch.schema.dims import Run
from jdispatch.schema.literals import format_literal
from jdispatch.schema.types import Alias, Role, TensorType, Type, innermost, required

NO_DEFAULT = inspect.Parameter.empty
_NO_LITERAL = "=..."


@dataclass(frozen=True, eq=False, repr=False)
class Argument:
    """An argument, or a return, whose name is "" if it has none."""

    name: str
    type: Type
    kwarg_only: bool = False
    default: Any = NO_DEFAULT

    @property
    def has_default(self) -> bool:
        return self.default is not NO_DEFAULT

    @cached_property
    def python_name(self) -> str:
        """The name as a Python parameter: `from_` for `from`."""
        return f"{self.name}_" if keyword.iskeyword(self.name) else self.name

    @cached_property
    def alias(self) -> Alias | None:
        """The alias annotation, wherever in the type it stands; of several, one that writes."""
        aliases = [type_.alias for type_ in self.type.walk() if type_.alias]
        return max(aliases, key=lambda alias: alias.is_write, default=None)

    @cached_property
    def is_write(self) -> bool:
        return self.alias is not None and self.alias.is_write

    @cached_property
    def role(self) -> Role:
        return self.type.role

    @cached_property
    def tensor_type(self) -> TensorType | None:
        """The tensor type inside any `?`, `[]` and dicts."""
        inner = innermost(self.type)
        return inner if isinstance(inner, TensorType) else None

    @cached_property
    def _leading_run(self) -> tuple[str | None, int]:
        dims = self.tensor_type.dims if self.tensor_type else None
        return (dims[0].name, len(dims) - 1) if dims and isinstance(dims[0], Run) else (None, 0)

    def core_rank(self, batch_name: str | None) -> int | None:
        """How many axes follow the leading `*batch_name`; None if the shape does not start so."""
        name, rank = self._leading_run
        return rank if name is not None and name == batch_name else None

    @cached_property
    def _text(self) -> str:
        try:
            default = f"={format_literal(self.default, self.type)}" if self.has_default else ""
        except ValueError:  # A method's default may be any object.
            default = _NO_LITERAL
        return f"{self.type} {self.name}{default}" if self.name else str(self.type)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<Argument {self}>"

    # By text, because `==` on defaults takes 1 for 1.0 and 0.0 for -0.0, and no NaN for itself.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Argument):
            return NotImplemented
        if self._text.endswith(_NO_LITERAL) and self.default is not other.default:
            return False
        return self._text == other._text and self.kwarg_only == other.kwarg_only

    def __hash__(self) -> int:
        return hash(self._text)


def _is_same(result: Argument, argument: Argument) -> bool:
    """Whether a return is the whole of an argument, and not, say, one item of its list."""
    if not result.alias or not argument.alias:
        return False
    if set(result.alias.before) & set(argument.alias.before) <= {"*"}:
        return False
    ours, theirs = (
        [(type(part), len(part.children)) for part in required(side.type).walk()]
        for side in (result, argument)
    )
    return ours == theirs


@dataclass(frozen=True, repr=False)
class Schema:
    """An operator's name, arguments and returns. `str()` of it parses back equal."""

    name: str
    overload_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    is_vararg: bool = False
    is_varret: bool = False

    @cached_property
    def namespace(self) -> str:
        return self.name.rpartition("::")[0]

    @cached_property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    @cached_property
    def positional_count(self) -> int:
        """How many of the arguments may be given by position."""
        return sum(not argument.kwarg_only for argument in self.arguments)

    @cached_property
    def written(self) -> dict[int, int]:
        """For each written argument's index, that of its new value in `functional_returns`."""
        unclaimed = dict(enumerate(self.returns))
        written, end = {}, len(self.returns)
        for index, argument in enumerate(self.arguments):
            if argument.is_write:
                aliases = (i for i, result in unclaimed.items() if _is_same(result, argument))
                written[index] = next(aliases, end)
                if unclaimed.pop(written[index], None) is None:
                    end += 1
        return written

    @cached_property
    def functional_returns(self) -> tuple[Argument, ...]:
        """What a kernel returns: the returns, then each written argument that none aliases."""
        return self.returns + tuple(
            dataclasses.replace(self.arguments[index], kwarg_only=False, default=NO_DEFAULT)
            for index, position in self.written.items()
            if position >= len(self.returns)
        )

    @cached_property
    def batch_name(self) -> str | None:
        """The name of the first leading `*name` among the arguments."""
        return next(filter(None, (argument._leading_run[0] for argument in self.arguments)), None)

    @cached_property
    def has_shapes(self) -> bool:
        """Whether any argument or return declares a shape or dtypes."""
        return any(
            isinstance(type_, TensorType) and (type_.dims is not None or type_.dtypes != "Tensor")
            for argument in self.arguments + self.returns
            for type_ in argument.type.walk()
        )

    @cached_property
    def signature(self) -> inspect.Signature:
        """The schema as a Python signature, for `help`."""
        parameter = inspect.Parameter
        parameters = [
            parameter(
                argument.python_name,
                parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default,
                annotation=str(argument.type),
            )
            for argument in self.arguments
        ]
        if self.is_vararg:
            taken = any(argument.name == "args" for argument in self.arguments)
            extras = parameter("varargs" if taken else "args", parameter.VAR_POSITIONAL)
            parameters.insert(self.positional_count, extras)
        # Python would refuse a required argument after one with a default, which a schema allows.
        return inspect.Signature(
            parameters, return_annotation=self._returns_text(), __validate_parameters__=False
        )

    def _returns_text(self) -> str:
        if self.is_varret:
            return "..."
        text = ", ".join(map(str, self.returns))
        return text if len(self.returns) == 1 and not text.startswith("(") else f"({text})"

    def __str__(self) -> str:
        parts = [str(argument) for argument in self.arguments]
        if self.positional_count < len(parts):
            parts.insert(self.positional_count, "*")
        if self.is_vararg:
            parts.append("...")
        return f"{self.full_name}({', '.join(parts)}) -> {self._returns_text()}"

    def __repr__(self) -> str:
        return f"<Schema {self}>"

    def __getstate__(self) -> dict[str, Any]:
        # Without the cached properties: unpickling would validate `signature`.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
