"""Matches a call's arguments to a schema, and a schema to the functions that implement it."""

import difflib
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jdispatch.errors import ArgumentError, RegistrationError, SchemaError
from jdispatch.schema.convert import ClassResolver, Mismatch, converter
from jdispatch.schema.distance import ANYTHING, distance
from jdispatch.schema.messages import describe, message
from jdispatch.schema.model import NO_DEFAULT, Argument, Schema
from jdispatch.schema.types import Role


def explain_mismatch(label: str, argument: Argument, mismatch: Mismatch) -> str:
    """Says what `label` should have been, and what it was."""
    found = describe(mismatch.value)
    if isinstance(mismatch.value, jax.core.Tracer):
        found = f"a traced {found}"
    elif mismatch.value is not None:
        found = f"{found} ({type(mismatch.value).__name__.removesuffix('Impl')})"
    place = f"its item {mismatch.path} is" if mismatch.path else "got"
    hint = f": {mismatch.hint}" if mismatch.hint else ""
    return f"{label} must be `{argument.type}`, but {place} {found}{hint}"


class Binder:
    """Binds calls to one schema. `resolve_class` finds the class for "ns.Name" at each call."""

    def __init__(self, schema: Schema, resolve_class: ClassResolver) -> None:
        self._schema = schema
        arguments = schema.arguments
        for name, count in Counter(argument.python_name for argument in arguments).items():
            if count > 1:
                raise SchemaError(message(schema, f"two arguments are named `{name}`; rename one"))
        self._positional = schema.positional_count
        self._converters = [converter(argument.type, resolve_class) for argument in arguments]
        self._defaults = [argument.default for argument in arguments]
        self._index = {
            name: index
            for index, argument in enumerate(arguments)
            for name in (argument.name, argument.python_name)
        }
        # A default list of operands is made anew for each call, since a kernel may change it.
        self._fresh = [
            index
            for index, argument in enumerate(arguments)
            if isinstance(argument.default, tuple) and argument.role is not Role.ATTRIBUTE
        ]
        required = [index for index, argument in enumerate(arguments) if not argument.has_default]
        self._enough = required[-1] + 1 if required else 0

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The values in the schema's order and in canonical form, then a variadic call's extras."""
        count = len(args)
        if count > self._positional:
            if not self._schema.is_vararg:
                raise self._too_many(count)
            return [*self.bind(args[: self._positional], kwargs), *args[self._positional :]]
        values = self._defaults.copy()
        converters = self._converters
        index = 0
        try:
            for index in self._fresh:
                values[index] = converters[index](values[index])
            for index in range(count):
                values[index] = converters[index](args[index])
            if kwargs:
                for name, value in kwargs.items():
                    index = self._index.get(name, -1)
                    if index < count or (name[-1] == "_" and self._is_respelled(index, kwargs)):
                        raise self._bad_keyword(name, count)
                    values[index] = converters[index](value)
        except Mismatch as mismatch:
            argument = self._schema.arguments[index]
            raise self._error(explain_mismatch(f"`{argument.name}`", argument, mismatch)) from None
        if count < self._enough:
            for value in values:
                if value is NO_DEFAULT:
                    raise self._missing(values)
        return values

    def distance(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """How much binding converts, 0 for not at all. Raises as `bind` does.

        It depends only on the arguments' classes, ranks, dtypes, weak types and lengths.
        """
        self.bind(args, kwargs)
        arguments = self._schema.arguments
        given = [
            *zip(arguments[: self._positional], args),
            *((arguments[self._index[name]], value) for name, value in kwargs.items()),
        ]
        extras = len(args[self._positional :]) * ANYTHING
        return extras + sum(distance(a.type, value, a.is_write) for a, value in given)

    def _is_respelled(self, index: int, kwargs: Mapping[str, Any]) -> bool:
        argument = self._schema.arguments[index]
        return argument.name != argument.python_name and argument.name in kwargs

    def _error(self, text: str) -> ArgumentError:
        return ArgumentError(message(self._schema, text))

    def _too_many(self, count: int) -> ArgumentError:
        arguments = self._schema.arguments
        if count <= len(arguments):
            name = arguments[self._positional].python_name
            return self._error(
                f"`{name}` is keyword-only, but was given by position; write `{name}=...`"
            )
        return self._error(
            f"too many positional arguments: it takes at most {self._positional}, but got {count}"
        )

    def _bad_keyword(self, name: str, count: int) -> ArgumentError:
        if name in self._index:
            how = "by position and by keyword" if self._index[name] < count else "in two spellings"
            return self._error(f"`{name}` was given twice, {how}")
        near = difflib.get_close_matches(str(name), self._index, n=1)
        hint = f"; did you mean `{near[0]}`?" if near else ""
        return self._error(f"unknown keyword argument `{name}`{hint}")

    def _missing(self, values: list[Any]) -> ArgumentError:
        names = [
            f"`{argument.name}`{' (keyword-only)' * argument.kwarg_only}"
            for argument, value in zip(self._schema.arguments, values)
            if value is NO_DEFAULT
        ]
        return self._error(f"missing argument{'s' * (len(names) > 1)} {', '.join(names)}")


def split_arguments(
    schema: Schema, values: Sequence[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Bound values as a kernel or rule takes them. A keyword-only `from` is passed as `from_`."""
    positional, declared = schema.positional_count, len(schema.arguments)
    if positional == declared:
        return tuple(values), {}
    keywords = {schema.arguments[i].python_name: values[i] for i in range(positional, declared)}
    return (*values[:positional], *values[declared:]), keywords


def check_signature(
    schema: Schema,
    fn: Callable[..., Any],
    role: str,
    leading: tuple[str, ...] = (),
    extra_keywords: tuple[str, ...] = (),
) -> None:
    """Raises unless `fn` takes `leading`, then the schema's arguments.

    It may also declare any of `extra_keywords`.
    """
    if not callable(fn):
        raise RegistrationError(message(schema, f"a {role} must be a function, not {describe(fn)}"))
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions don't say what they take.
        return
    names, keywords = split_arguments(schema, [arg.python_name for arg in schema.arguments])
    keywords |= {name: name for name in extra_keywords if name in signature.parameters}
    bind = signature.bind_partial if schema.is_vararg else signature.bind
    try:
        bind(*leading, *names, **keywords)
    except TypeError as error:
        wanted = [*leading, *names, *["*args" if schema.is_vararg else "*"], *keywords]
        text = (
            f"the {role} `{getattr(fn, '__name__', type(fn).__name__)}` can't take the schema's "
            f"arguments: {error}\n  it takes  {signature}\n"
            f"  it needs  ({', '.join(wanted).removesuffix('*').removesuffix(', ')})"
        )
        if role == "kernel" and "out" in signature.parameters.keys() - {*wanted}:
            text += "\n  To fill `out`, put `@jd.numpy_kernel` or `@jd.numba_kernel` right above it"
        raise RegistrationError(message(schema, text)) from None
    check_order(schema, names, list(signature.parameters)[len(leading) :], role)


def check_order(schema: Schema, names: Sequence[str], taken: Sequence[str], role: str) -> None:
    """Raises if the parameters `taken` start with the arguments' `names` in another order."""
    taken = taken[: len(names)]
    if list(taken) != list(names) and sorted(taken) == sorted(names):
        text = (
            f"the {role} takes ({', '.join(taken)}), but gets its arguments by position, in the "
            f"schema's order; write ({', '.join(names)})"
        )
        raise RegistrationError(message(schema, text))
