"""Fits a description's slots and attributes to a schema, by way of a kernel signature."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.errors import ArgumentError, RegistrationError
from jdispatch.legacy.description import KernelSignature, OpDescription
from jdispatch.schema import Argument, ListType, OptionalType, Role, Schema
from jdispatch.schema.types import innermost, kind_name, required


def derive_signature(name: str, schema: Schema, description: OpDescription) -> KernelSignature:
    """The schema's own names, in the description's letter case. An unnamed result is `out`."""

    def spelled(names: Iterable[str], *among: Iterable[str]) -> list[str]:
        written = [each for group in among for each in group]
        folded = {each.lower(): each for each in written}
        return [n if n in written else folded.get(n.lower(), n) for n in names]

    inputs, attributes = ([argument.name for argument in group] for group in _groups(schema))
    results = [result.name or "out" for result in schema.returns]
    if len(set(results)) < len(results):
        raise RegistrationError(
            f"{schema.full_name} doesn't name its results, so they can't be matched with the "
            f"outputs of `{description.type}`: name them, or register a signature"
        )
    return KernelSignature(
        name,
        spelled(inputs, description.inputs),
        spelled(attributes, description.attributes, description.inputs),
        spelled(results, description.outputs),
    )


def check_fit(signature: KernelSignature, schema: Schema, description: OpDescription) -> None:
    """Raises unless the description has all that the operator requires. Needs no values."""
    for argument, source in _sources(signature, schema):
        count = len(description.inputs.get(source, ()))
        if count > 1 and not _is_list(argument):
            raise ArgumentError(
                f"`{description.type}` has {count} variables in `{source}`, "
                f"but `{argument}` of {schema.full_name} takes one"
            )
        given = count or (not _is_input(argument) and source in description.attributes)
        if not (given or argument.has_default or isinstance(argument.type, OptionalType)):
            kind = "input" if _is_input(argument) else "attribute"
            raise ArgumentError(
                f"`{description.type}` has no {kind} `{source}`, "
                f"which {schema.full_name} needs as `{argument}`"
            )


def bind_arguments(
    signature: KernelSignature,
    schema: Schema,
    description: OpDescription,
    variables: Mapping[str, Any],
) -> dict[str, Any]:
    """The operator's arguments by name."""
    arguments = {}
    for argument, source in _sources(signature, schema):
        if names := description.inputs.get(source):
            if missing := [name for name in names if name not in variables]:
                raise ArgumentError(
                    f"`{description.type}` reads `{missing[0]}` in `{source}`, which has no value"
                )
            values = [variables[name] for name in names]
            if _is_input(argument):
                value = values if _is_list(argument) else values[0]
            else:
                value = _attribute(values, argument, f"`{source}` of `{description.type}`")
        elif not _is_input(argument) and source in description.attributes:
            value = description.attributes[source]
        else:
            value = argument.default if argument.has_default else None
        arguments[argument.name] = value
    return arguments


def name_results(
    signature: KernelSignature, schema: Schema, description: OpDescription, results: Any
) -> dict[str, Any]:
    """The results under the names of the description's output variables."""
    named: dict[str, Any] = {}
    results = [results] if len(schema.returns) == 1 else results or ()
    for slot, declared, result in zip(signature.outputs, schema.returns, results):
        names = description.outputs.get(slot, ())
        values = result if _is_list(declared) else [result]
        if names and len(names) != len(values):
            raise ArgumentError(
                f"`{description.type}` has {len(names)} variables in `{slot}`, "
                f"but {schema.full_name} gives {len(values)}"
            )
        named.update(zip(names, values))
    return named


def _is_input(argument: Argument) -> bool:
    return argument.role is not Role.ATTRIBUTE and kind_name(innermost(argument.type)) != "Scalar"


def _is_list(argument: Argument) -> bool:
    return isinstance(required(argument.type), ListType)


def _groups(schema: Schema) -> tuple[list[Argument], list[Argument]]:
    inputs = [argument for argument in schema.arguments if _is_input(argument)]
    return inputs, [argument for argument in schema.arguments if not _is_input(argument)]


def _sources(signature: KernelSignature, schema: Schema) -> list[tuple[Argument, str]]:
    """Each argument with the old name that feeds it. Trailing ones with defaults may have none."""
    pairs: list[tuple[Argument, str]] = []
    fits = len(signature.outputs) <= len(schema.returns)
    for group, names in zip(_groups(schema), (signature.inputs, signature.attributes)):
        fits &= len(names) <= len(group) and all(a.has_default for a in group[len(names) :])
        pairs += zip(group, names)
    if not fits:
        raise RegistrationError(
            f"the numbers of inputs, attributes and outputs don't agree between\n"
            f"  {signature}\n  {schema}"
        )
    return pairs


def _attribute(tensors: Sequence[Any], argument: Argument, source: str) -> Any:
    """The value of an attribute that is given as tensors. Only a `Scalar` may stay traced."""
    if argument.role is Role.ATTRIBUTE:
        if any(isinstance(tensor, jax.core.Tracer) for tensor in tensors):
            raise ArgumentError(
                f"{source} sets `{argument}`, which must be known while tracing, but it is "
                "traced. It may depend on shapes and constants, not on the values of inputs"
            )
        numbers = [number for tensor in tensors for number in np.asarray(tensor).ravel().tolist()]
    elif _is_list(argument):
        numbers = [number for tensor in tensors for number in tensor.ravel()]
    else:
        numbers = [tensor.reshape(()) for tensor in tensors if tensor.size == 1]
    if _is_list(argument):
        return numbers
    if len(numbers) != 1:
        raise ArgumentError(
            f"{source} has shape {list(tensors[0].shape)}, but `{argument}` is one number"
        )
    return numbers[0]
