"""An operator as a saved program describes it, and as today's operator wants it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jdispatch.errors import ArgumentError
from jdispatch.legacy.selected_rows import SelectedRows
from jdispatch.registry.traits import as_names

STANDARD_SUFFIXES = ("raw", "sr")

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True, init=False)
class OpDescription:
    """One operator of a saved program. Each slot names one variable, several or none."""

    type: str
    inputs: Mapping[str, Names]
    attributes: Mapping[str, Any]
    outputs: Mapping[str, Names]

    def __init__(
        self,
        type: str,
        inputs: Mapping[str, str | Sequence[str]],
        attributes: Mapping[str, Any],
        outputs: Mapping[str, str | Sequence[str]],
    ) -> None:
        # A slot that is present and empty means the same as one that is absent.
        vars(self).update(
            type=type,
            inputs={slot: as_names(names) for slot, names in inputs.items() if names},
            attributes=dict(attributes),
            outputs={slot: as_names(names) for slot, names in outputs.items() if names},
        )


@dataclasses.dataclass(frozen=True, init=False)
class KernelSignature:
    """Today's operator, and the old names that feed it, in that operator's order.

    `inputs` fill its tensor and class arguments, and `attributes` the others. A name in
    `attributes` may be that of an input slot.
    """

    name: str
    inputs: Names
    attributes: Names
    outputs: Names

    def __init__(
        self,
        name: str,
        inputs: str | Sequence[str],
        attributes: str | Sequence[str],
        outputs: str | Sequence[str],
    ) -> None:
        vars(self).update(
            name=name,
            inputs=as_names(inputs),
            attributes=as_names(attributes),
            outputs=as_names(outputs),
        )

    @property
    def base_name(self) -> str:
        """The name without its standard suffixes: `multiply` for `multiply_raw_sr`."""
        return self._split()[0]

    @property
    def suffixes(self) -> Names:
        """The standard suffixes that the name ends in."""
        return self._split()[1]

    def variant(self, *suffixes: str) -> "KernelSignature":
        """This signature for the variant that also has `suffixes`, given in any order."""
        if unknown := set(suffixes) - set(STANDARD_SUFFIXES):
            raise ArgumentError(
                f"{min(unknown)!r} is not a standard suffix; they are {STANDARD_SUFFIXES}"
            )
        stacked = [s for s in STANDARD_SUFFIXES if s in suffixes or s in self.suffixes]
        base, dot, overload = self.base_name.partition(".")
        name = "_".join([base, *stacked]) + dot + overload
        return KernelSignature(name, self.inputs, self.attributes, self.outputs)

    def _split(self) -> tuple[str, Names]:
        base, dot, overload = self.name.partition(".")
        found: Names = ()
        for suffix in reversed(STANDARD_SUFFIXES):
            if base.endswith("_" + suffix):
                base, found = base.removesuffix("_" + suffix), (suffix, *found)
        return base + dot + overload, found


@dataclasses.dataclass(frozen=True)
class MappingContext:
    """What an argument-mapping function may ask. An empty slot counts as absent."""

    description: OpDescription
    _variables: Mapping[str, Any]

    def has_input(self, slot: str) -> bool:
        return slot in self.description.inputs

    def has_output(self, slot: str) -> bool:
        return slot in self.description.outputs

    def has_attribute(self, name: str) -> bool:
        return name in self.description.attributes

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.description.attributes.get(name, default)

    def input_count(self, slot: str) -> int:
        return len(self.description.inputs.get(slot, ()))

    def output_count(self, slot: str) -> int:
        return len(self.description.outputs.get(slot, ()))

    def is_selected_rows(self, slot: str) -> bool:
        """Whether the input slot holds a row-sparse value."""
        names = self.description.inputs.get(slot, ())
        return any(isinstance(self._variables.get(name), SelectedRows) for name in names)

    def is_dense(self, slot: str) -> bool:
        """Whether the input slot is filled, and with arrays alone."""
        return self.has_input(slot) and not self.is_selected_rows(slot)

    def first_input(self, *slots: str, otherwise: str) -> str:
        """The first of `slots` that is filled, else the attribute name `otherwise`."""
        return next(filter(self.has_input, slots), otherwise)
