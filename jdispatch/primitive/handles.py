"""What it takes for an operator to return a handle, or to be given one at run time."""

from collections.abc import Sequence
from typing import Any

import jax

from jdispatch.errors import ArgumentError, DerivativeError, RegistrationError
from jdispatch.primitive.call import Call
from jdispatch.registry import carried, tokens
from jdispatch.registry.carried import Carried
from jdispatch.registry.classes import resolve_class
from jdispatch.registry.table import Table
from jdispatch.registry.traits import Batched, SideEffect
from jdispatch.schema import ClassType, message


def with_made_types(table: Table, results: Sequence[Any]) -> tuple[Any, ...]:
    """The results' types, with that of each handle that an opaque kernel is to make filled in."""
    schema, results = table.schema, list(results)
    for index, declared in enumerate(() if table.reference else schema.functional_returns):
        if isinstance(declared.type, ClassType) and results[index] is None:
            known = resolve_class(declared.type.name)
            if known and known.__wrapped__ in carried.CLASSES:
                results[index] = Carried(known.__wrapped__, tokens.TYPE)
                if trait := table.trait(SideEffect) or table.trait(Batched):
                    text = f"an operator that returns a handle can't have the trait {trait}"
                    raise RegistrationError(message(schema, text))
    return tuple(results)


def with_origins(table: Table, results: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
    """A call's results, with each handle that its kernel made given what it was made from."""
    if table.reference:
        return results
    return [
        Carried(*carried.parts(x)[:2], operands) if carried.is_carried(x) else x for x in results
    ]


def check_unchanged(table: Table, values: Sequence[Any]) -> None:
    """A handle that a program made may be made again, which would undo any change to it."""
    for value in carried.among(values) if table.trait(SideEffect) else ():
        cls, _, origin = carried.parts(value)
        if origin is not None:
            text = (
                f"it has side effects, so it can't take a {cls.__name__} that was made under the "
                "same `jit` or other transformation. Make the instance outside, and pass it in"
            )
            raise ArgumentError(message(table.schema, text))


def check_constant(call: Call, moving: Sequence[int]) -> None:
    """Raises if a rule would have to give a derivative by a handle, which has no entry in one."""
    for value in carried.among(call.arguments.fill(range(len(call.arguments.owners())))):
        if not set(moving).isdisjoint(jax.tree.leaves(value)):
            text = (
                f"can't be differentiated through a {carried.parts(value)[0].__name__}. Make it "
                "from `jax.lax.stop_gradient(...)` of the arrays. If you need the derivative by "
                "them, pass them to this operator too, and give it in the rule"
            )
            raise DerivativeError(message(call.schema, text))
