"""Everything ever registered under one operator's name, and the table that results.

Registrations are layered. The newest for a slot is the one in force, and withdrawing an owner's
uncovers those beneath, in whatever order owners come and go.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from jdispatch.errors import NotRegisteredError, RedefinitionWarning, RegistrationError
from jdispatch.registry import contexts
from jdispatch.registry.kernel import CATCH_ALL, Kernel
from jdispatch.registry.origin import Origin
from jdispatch.registry.table import Definition, Rule, Table
from jdispatch.schema import message

Slot = str | Rule | type
"""A kernel's name, a kind of rule, or an interface."""

_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    slot: Slot | None
    """`None` for a definition."""
    value: Any
    """`None` for a kernel that was removed."""
    origin: Origin
    owner: object
    """What can withdraw it; `None` for nothing."""
    meaning: tuple[Any, ...] | None = None
    """That of the definition that it was written for; `None` while it waits for one."""

    def __str__(self) -> str:
        if isinstance(self.slot, type):
            return f"interface {self.slot.__name__} ({self.origin})"
        title = f"kernel `{self.slot}`" if isinstance(self.slot, str) else self.slot
        return f"{title} ({self.origin})"


class Entry:
    """One overload. It outlives its definitions, so that old references follow a redefinition."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.id = next(_serials)
        self.table: Table | None = None
        self.watchers: list[Callable[[], None]] = []
        self._layers: list[Layer] = []
        self._traced = False

    def __repr__(self) -> str:
        return self.name

    def current(self) -> Table:
        table = self.table
        if table is None:
            raise NotRegisteredError(f"{self.name} is no longer defined: its library was closed")
        return table

    def read(self) -> Table:
        """The table, for a use that JAX may cache: the next change invalidates what is traced."""
        self._traced = True
        return self.current()

    def layer(self, slot: Slot) -> Layer | None:
        """The registration in force for `slot`."""
        return _in_force(self._layers).get(slot)

    def define(self, definition: Definition, owner: object = None) -> None:
        """Defines the operator, or redefines it and drops what was written for another meaning."""
        for trait in definition.traits:
            trait.verify_schema(definition.schema)
        if definition.body is not None:
            Kernel(CATCH_ALL, definition.body, definition.origin).check(definition.schema)
        with contexts.lock:
            layers = [x for x in self._layers if x.slot is not None or x.owner is not owner]
            for index, layer in enumerate(layers):
                if layer.slot is not None and layer.meaning is None:
                    _check(layer, definition)
                    layers[index] = dataclasses.replace(layer, meaning=definition.meaning)
            if self.table and self.table.definition.origin.module != definition.origin.module:
                _warn(definition.origin, f"{self.name} was defined at {self.table.definition.origin}"
                      " and is replaced")  # fmt: skip
            shown = _in_force(self._layers).values() if self.table else layers
            dropped = [
                str(layer)
                for layer in shown
                if layer.slot and layer.value and layer.meaning not in (None, definition.meaning)
            ]
            if dropped:
                _warn(definition.origin, f"{self.name} has a new body or schema, so these are "
                      f"dropped; register them again: {', '.join(dropped)}")  # fmt: skip
            layers.append(Layer(None, definition, definition.origin, owner))
            definitions = [layer.value for layer in layers if layer.slot is None]
            self._commit(
                [
                    layer
                    for layer in layers
                    if layer.slot is None or any(layer.meaning == d.meaning for d in definitions)
                ]
            )

    def register(self, slot: Slot, value: Any, origin: Origin, owner: object = None) -> None:
        """Puts a kernel, rule or interface in `slot`. It may come before the definition."""
        with contexts.lock:
            definition = self.table.definition if self.table else None
            layer = Layer(slot, value, origin, owner, definition.meaning if definition else None)
            if definition and value is not None:
                _check(layer, definition)
            old = self.layer(slot)
            if isinstance(value, Kernel) and old and old.origin.module != origin.module:
                _warn(origin, f"{self.name}: {old} is replaced from another module")
            kept = [
                other
                for other in self._layers
                if (other.slot, other.owner, other.meaning) != (slot, owner, layer.meaning)
            ]
            self._commit([*kept, layer])

    def withdraw(self, owner: object) -> None:
        """Undoes all that `owner` registered."""
        with contexts.lock:
            layers = [layer for layer in self._layers if layer.owner is not owner]
            if self.table and all(layer.slot is not None for layer in layers):
                layers = [layer for layer in layers if layer.owner is not None]
            self._commit(layers)

    def _commit(self, layers: list[Layer]) -> None:
        self._layers = layers
        self.table = _table(layers)
        for watcher in self.watchers:
            watcher()
        self.invalidate()

    def invalidate(self) -> None:
        """Makes all that may have traced this operator trace again."""
        if self._traced:
            self._traced = False
            contexts.invalidate_traces()


def _newest_definition(layers: list[Layer]) -> Definition | None:
    return next((layer.value for layer in reversed(layers) if layer.slot is None), None)


def _in_force(layers: list[Layer]) -> dict[Slot, Layer]:
    """The newest layer of each slot that holds for the newest definition, oldest first."""
    definition = _newest_definition(layers)
    found: dict[Slot, Layer] = {}
    for layer in layers:
        if definition and layer.value is definition:
            if definition.body is not None and not definition.composite:
                kernel = Kernel(CATCH_ALL, definition.body, layer.origin)
                found[CATCH_ALL] = Layer(CATCH_ALL, kernel, layer.origin, layer.owner)
        elif layer.slot is not None and (not definition or layer.meaning == definition.meaning):
            found.pop(layer.slot, None)
            if layer.value is not None:
                found[layer.slot] = layer
    return found


def _table(layers: list[Layer]) -> Table | None:
    definition = _newest_definition(layers)
    if definition is None:
        return None
    found = _in_force(layers)

    def of_kind(kind: type) -> dict[Any, Any]:
        return {slot: layer.value for slot, layer in found.items() if isinstance(slot, kind)}

    return Table(definition, of_kind(str), of_kind(Rule), of_kind(type))


def _check(layer: Layer, definition: Definition) -> None:
    schema, slot = definition.schema, layer.slot
    if isinstance(slot, type):
        if hasattr(slot, "verify"):
            slot.verify(schema, layer.value)
    elif definition.composite:
        text = f"a composite takes no {layer}; register it on an operator that the composite calls"
        raise RegistrationError(message(schema, text))
    elif isinstance(slot, Rule):
        slot.check(schema, layer.value)
    else:
        layer.value.check(schema)


def _warn(origin: Origin, text: str) -> None:
    warnings.warn_explicit(text, RedefinitionWarning, origin.file, origin.line, origin.module)
