"""Traits: properties that an operator declares, and that transformations may then rely on."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jdispatch.errors import RegistrationError, ShapeError
from jdispatch.schema import Argument, Schema, describe, message

__all__ = ["Batched", "Elementwise", "Linear", "SameOperandsAndResultType", "SideEffect", "Trait"]


@dataclasses.dataclass(frozen=True)
class Trait:
    """Base of all traits. A subclass overrides whichever hooks it needs.

    `arguments` are the bound arguments in the schema's order and `results` has an entry for each
    return. Every array in them is a `jax.ShapeDtypeStruct`.
    """

    def verify_schema(self, schema: Schema) -> None:
        """Raises if an operator with this schema can't have the trait."""

    def verify_call(self, schema: Schema, arguments: Sequence[Any]) -> None:
        """Raises if the trait does not allow these arguments. Runs at trace time."""

    def result_types(self, schema: Schema, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """The results' types, if the trait decides them."""
        return None

    def check(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raises if the trait is false for `op(*args, **kwargs)`. `opcheck` runs it on values."""

    def __str__(self) -> str:
        changed = any(getattr(self, f.name) != f.default for f in dataclasses.fields(self))
        return repr(self) if changed else type(self).__name__


@dataclasses.dataclass(frozen=True)
class Batched(Trait):
    """The operator treats each index of the schema's leading `*name` axes independently.

    `summed` names results that have no batch axes and are sums over them, as the gradient of a
    weight is.
    """

    summed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "summed", as_names(self.summed))

    def core_rank(self, schema: Schema, argument: Argument) -> int | None:
        """How many axes follow the batch axes of `argument`; `None` if it has no batch axes."""
        return argument.core_rank(schema.batch_name) if schema.batch_name else None

    def verify_schema(self, schema: Schema) -> None:
        if all(self.core_rank(schema, argument) is None for argument in schema.arguments):
            _refuse(self, schema, "an argument with leading batch axes, such as `Float<*b n>`")
        _require_names(self, schema, self.summed, schema.functional_returns, "result")
        for result in schema.functional_returns:
            declared = result.tensor_type is not None and result.tensor_type.dims is not None
            if declared and (self.core_rank(schema, result) is None) != (
                result.name in self.summed
            ):
                _refuse(self, schema, "the batch axes on each result that is not in `summed`")


@dataclasses.dataclass(frozen=True)
class Elementwise(Batched):
    """Each element of the results depends only on that element of the broadcast tensors."""

    def core_rank(self, schema: Schema, argument: Argument) -> int | None:
        tensor = argument.tensor_type
        if tensor is None or tensor.dims == ():
            return None
        if tensor.dims is None or schema.batch_name is None:
            return 0
        return super().core_rank(schema, argument)


@dataclasses.dataclass(frozen=True)
class Linear(Trait):
    """The operator is linear in its floating-point tensors, or in the named `arguments`."""

    arguments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "arguments", as_names(self.arguments))

    def covers(self, argument: Argument) -> bool:
        if self.arguments:
            return argument.name in self.arguments
        return argument.tensor_type is not None

    def verify_schema(self, schema: Schema) -> None:
        _require_names(self, schema, self.arguments, schema.arguments, "argument")
        if not any(map(self.covers, schema.arguments)):
            _refuse(self, schema, "a tensor argument")


@dataclasses.dataclass(frozen=True)
class SideEffect(Trait):
    """Calls act on the world, so they are never dropped, merged or reordered among themselves."""


@dataclasses.dataclass(frozen=True)
class SameOperandsAndResultType(Trait):
    """All tensor arguments and all results have one shape and one dtype."""

    def verify_schema(self, schema: Schema) -> None:
        if not any(argument.tensor_type for argument in schema.arguments):
            _refuse(self, schema, "a tensor argument")
        if not all(result.type == result.tensor_type for result in schema.returns):
            _refuse(self, schema, "results that are single tensors")

    def verify_call(self, schema: Schema, arguments: Sequence[Any]) -> None:
        (first_name, first), *others = _tensors(schema, arguments)
        for name, other in others:
            if (other.shape, other.dtype) != (first.shape, first.dtype):
                text = (
                    f"`{name}` is {describe(other)} and `{first_name}` is {describe(first)}, "
                    f"but {self} needs them equal"
                )
                raise ShapeError(message(schema, text))

    def result_types(self, schema: Schema, arguments: Sequence[Any]) -> Sequence[Any]:
        _, first = _tensors(schema, arguments)[0]
        return [first] * len(schema.functional_returns)


def as_traits(traits: Any) -> tuple[Trait, ...]:
    """Takes one trait or several, each as an instance or a class."""
    is_several = isinstance(traits, Iterable) and not isinstance(traits, str)
    return tuple(map(_as_trait, traits if is_several else [traits]))


def _as_trait(trait: Any) -> Trait:
    instance = trait() if isinstance(trait, type) and issubclass(trait, Trait) else trait
    if not isinstance(instance, Trait):
        known = ", ".join(f"`jd.traits.{name}`" for name in __all__ if name != "Trait")
        raise RegistrationError(
            f"{trait!r} is not a trait; `traits` takes {known} and subclasses of `jd.traits.Trait`"
            + ". To pass the body, write `jd.op(schema)(fn)`" * callable(trait)
        )
    return instance


def _tensors(schema: Schema, arguments: Sequence[Any]) -> list[tuple[str, Any]]:
    tensors = [
        (argument.name, leaf)
        for argument, value in zip(schema.arguments, arguments)
        if argument.tensor_type
        for leaf in jax.tree.leaves(value)
    ]
    if not tensors:
        raise ShapeError(message(schema, "the call has no tensor to take its result's type from"))
    return tensors


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


def _require_names(
    trait: Trait, schema: Schema, names: Sequence[str], among: Sequence[Argument], noun: str
) -> None:
    for name in set(names) - {argument.name for argument in among}:
        _refuse(trait, schema, f"the {noun} `{name}`")


def _refuse(trait: Trait, schema: Schema, need: str) -> None:
    raise RegistrationError(message(schema, f"the trait {trait} needs {need}"))
