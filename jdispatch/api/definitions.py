"""Defining operators: the one mechanism behind `@jd.op`, `jd.define` and `Library.define`."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from jdispatch.api.namespaces import named, with_namespace
from jdispatch.api.operators import Operator, entry_of
from jdispatch.base.tracebacks import boundary
from jdispatch.compiler.kernel import CompiledKernel
from jdispatch.errors import RegistrationError, SchemaError
from jdispatch.registry.classes import resolve_class
from jdispatch.registry.foreign_kernel import ForeignKernel, python_function
from jdispatch.registry.kernel import Kernel
from jdispatch.registry.origin import Origin
from jdispatch.registry.table import Definition
from jdispatch.registry.traits import as_traits
from jdispatch.schema import Binder, Schema, describe, parse_schema, schema_from_function

P = ParamSpec("P")
R = TypeVar("R")


def schema_of(text: str | Schema, fn: Any, namespace: str = "") -> Schema:
    """The schema that `text` spells, or that `fn`'s annotations do if `text` is only a name."""
    if isinstance(text, Schema):
        schema = text
    elif not isinstance(text, str):
        raise SchemaError(f"a schema is a string, not {describe(text)}")
    elif "(" in text or fn is None:
        schema = parse_schema(text)
    else:
        schema = schema_from_function(text, python_function(fn))
    if not schema.namespace:
        if not namespace:
            name = schema.full_name
            raise SchemaError(f'`{name}` needs a namespace; write "{with_namespace(name)}"')
        schema = dataclasses.replace(schema, name=f"{namespace}::{schema.name}")
    if schema.overload_name == "default":
        schema = dataclasses.replace(schema, overload_name="")
    return schema


def register(
    schema: Schema,
    body: Any,
    owner: object = None,
    *,
    traits: Iterable[Any] = (),
    composite: bool = False,
    preferred: bool = False,
) -> Operator[..., Any]:
    Binder(schema, resolve_class)  # Refuses a schema that parses but can't be called.
    if composite and (body is None or isinstance(body, ForeignKernel)):
        raise RegistrationError(
            f"{schema.full_name}: a composite needs a Python function as its body"
        )
    # A compiled kernel may be passed over, and its function gives shapes and derivatives.
    compiled, body = (body, body.function) if isinstance(body, CompiledKernel) else (None, body)
    definition = Definition(
        schema, Origin.of_caller(), body, as_traits(traits), composite, preferred
    )
    operator = named(schema.full_name)
    entry_of(operator).define(definition, owner)
    if compiled:
        kernel = Kernel("compiled", compiled, definition.origin, "cpu")
        entry_of(operator).register(kernel.name, kernel, kernel.origin, owner)
    return operator


@overload
def op(schema: Callable[P, R], /) -> Operator[P, R]: ...
@overload
def op(
    schema: str | Schema | None = None,
    traits: Iterable[Any] = (),
    *,
    composite: bool = False,
    preferred: bool = False,
) -> Callable[[Callable[P, R] | ForeignKernel], Operator[P, R]]: ...
@boundary
def op(
    schema: Any = None,
    traits: Iterable[Any] = (),
    *,
    composite: bool = False,
    preferred: bool = False,
) -> Any:
    """A decorator that defines an operator, with the function as its catch-all kernel.

    Args:
        schema: A schema; or "ns::name", and the annotations give the rest. Without it, the name is
            the function's and the namespace is its module's.
        traits: What is true of the operator; see `jd.traits`.
        composite: The function expands into other operators at the call. No primitive is made.
        preferred: This overload wins when another fits a call equally well.
    """
    if callable(schema):
        return op(None, traits, composite=composite, preferred=preferred)(schema)
    traits = as_traits(traits)

    @boundary
    def decorate(fn: Any) -> Operator[..., Any]:
        parsed = schema_of(_default_name(fn) if schema is None else schema, fn)
        return register(parsed, fn, traits=traits, composite=composite, preferred=preferred)

    return decorate


@boundary
def define(
    schema: str | Schema, traits: Iterable[Any] = (), *, preferred: bool = False
) -> Operator[..., Any]:
    """Defines an operator that has no kernel yet."""
    return register(schema_of(schema, None), None, traits=traits, preferred=preferred)


@boundary
def op_family(
    template: str, traits: Iterable[Any] = (), *, composite: bool = False, **choices: Sequence[Any]
) -> Callable[[Any], list[Operator[..., Any]]]:
    """A decorator that defines an operator for each way to fill `template` from `choices`.

    `@op_family("ns::twice.{T}({T} a) -> {T}", T=["int", "float"])` defines two overloads.
    """
    traits = as_traits(traits)

    @boundary
    def decorate(fn: Any) -> list[Operator[..., Any]]:
        fillings = (dict(zip(choices, row)) for row in itertools.product(*choices.values()))
        try:
            schemas = [schema_of(template.format(**filling), fn) for filling in fillings]
        except KeyError as error:
            raise SchemaError(f"{template}: no list of values is given for {error}") from None
        if len({schema.full_name for schema in schemas}) < len(schemas):
            raise SchemaError(f"{template}: each member needs a name or overload name of its own")
        return [register(schema, fn, traits=traits, composite=composite) for schema in schemas]

    return decorate


def _default_name(fn: Any) -> str:
    function = python_function(fn)
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise SchemaError(f'{describe(fn)} has no name of its own; write `jd.op("ns::name")`')
    module = re.sub(r"\W", "_", function.__module__ or "main").strip("_")
    return f"{module}::{name}"
