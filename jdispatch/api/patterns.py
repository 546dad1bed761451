"""Registers a pattern: works out which of its parameters are which, and an example of them."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.errors import RegistrationError
from jdispatch.registry import routes
from jdispatch.registry.entry import Entry
from jdispatch.registry.origin import Origin
from jdispatch.rewriting import sketches
from jdispatch.schema import Role, Schema, describe, message
from jdispatch.schema.dims import Axis
from jdispatch.schema.dtypes import DTYPES
from jdispatch.schema.types import TensorType

_DTYPES: dict[str, Any] = {
    "Int": "int32",
    "Integer": "int32",
    "UInt": "uint32",
    "Complex": "complex64",
    **DTYPES,
}


def add_pattern(
    operator: Callable[..., Any],
    entry: Entry,
    example: Sequence[Any] | None,
    options: Any,
    replacement: Callable[..., Any] | None,
    fn: Any,
) -> Any:
    definition = entry.current().definition
    schema = definition.schema
    if not callable(fn):
        raise RegistrationError(message(schema, f"a pattern is a function, not {describe(fn)}"))
    parameters = inspect.signature(fn).parameters
    roles = {argument.name: argument.role for argument in schema.arguments}
    if replacement is None and (unknown := [name for name in parameters if name not in roles]):
        text = f"the pattern's parameter `{unknown[0]}` is none of the operator's arguments"
        raise RegistrationError(message(schema, text))
    if example is None:
        tensors = [name for name in parameters if roles.get(name) is Role.OPERAND]
        types = _from_schema(schema, tensors)
    elif isinstance(example, tuple | list) and all(hasattr(x, "shape") for x in example):
        tensors = list(parameters)[: len(example)]
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in example)
    else:
        text = f"a pattern's `example` is a tuple of arrays, not {describe(example)}"
        raise RegistrationError(message(schema, text))
    listed: Any = next(iter(options(*types)), {}) if options else {}
    numbers = [
        name
        for name, parameter in parameters.items()
        if name not in (*tensors, *listed)
        if parameter.default is parameter.empty or isinstance(parameter.default, float)
    ]
    for argument in schema.arguments:
        if argument.name in numbers and not replacement and "float" not in str(argument.type):
            text = f"`{argument.name}` is no float, so the pattern's `options` must list its values"
            raise RegistrationError(message(schema, text))
    origin, call = Origin.of_caller(), replacement or (lambda **arguments: operator(**arguments))
    pattern = routes.Pattern(
        entry, definition, fn, origin, tuple(tensors), types, tuple(numbers), options, call
    )
    if not routes.is_shipped(origin):  # Those are traced when they are first needed.
        sketches.check(pattern)
    routes.add_pattern(pattern)
    return fn


def _from_schema(schema: Schema, names: Sequence[str]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Types with no batch axes, and with one axis where the schema gives no shape."""
    supply, sizes, types = itertools.count(5, 2), dict[Any, int](), {}
    for argument in schema.arguments:
        tensor = next((t for t in argument.type.walk() if isinstance(t, TensorType)), None)
        dims = () if tensor is None else (Axis("n"),) if tensor.dims is None else tensor.dims
        shape = [
            dim.size if isinstance(dim.size, int) else sizes.setdefault(dim.size, next(supply))
            for dim in dims
            if isinstance(dim, Axis)
        ]
        dtype = np.dtype(_DTYPES.get(tensor.dtypes if tensor else "", "float32"))
        types[argument.name] = jax.ShapeDtypeStruct(shape, dtype)
    return tuple(types[name] for name in names)
