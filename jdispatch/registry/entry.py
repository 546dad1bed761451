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
from jdispatch.registry.interfaces import Autocast, Cost
from jdispatch.registry.kernel import CATCH_ALL, Kernel
from jdispatch.registry.origin import Origin
from jdispatch.registry.sameness import Snapshot
from jdispatch.registry.table import Definition, Rule, Table
from jdispatch.schema import message

Slot = str | Rule | type
"""A kernel's name, a kind of rule, or an interface."""

UNDEFINED = (
    "is no longer defined: its library was closed. Use it inside the library's `with` block, or "
    "make the library without `with`"
)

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
    written_for: Definition | None = None
    """`None` for a definition, and while it waits for one."""

    def replaces(self, other: "Layer") -> bool:
        """Whether `other` could never be uncovered again, or is from before a reload."""
        if other.slot is not None and other.origin.is_reloaded_at(self.origin):
            return True
        if other.slot != self.slot or other.owner is not self.owner:
            return False
        return not self.written_for or self.written_for.agrees_with(other.written_for)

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
        self.is_traced = False
        self._as_traced: tuple[int, Snapshot] | None = None

    def __repr__(self) -> str:
        return self.name

    def current(self) -> Table:
        table = self.table
        if table is None:
            raise NotRegisteredError(f"{self.name} {UNDEFINED}")
        return table

    def read(self) -> Table:
        """The table, for a use that JAX may cache: the next change invalidates what is traced."""
        self.is_traced = True
        table, epoch = self.current(), contexts.epoch()
        if self._as_traced is None or self._as_traced[0] != epoch:
            self._as_traced = epoch, self._snapshot(table)
        return table

    def _snapshot(self, table: Table) -> Snapshot:
        imported = [layer.value for layer in self._layers if layer.origin.is_import]
        parts = [*imported, *(x.body for x in imported if isinstance(x, Definition))]
        parts += [part for x in imported if isinstance(x, Kernel) for part in (x.fn, x.when)]
        return Snapshot(table, set(map(id, parts)))

    @property
    def origins(self) -> list[Origin]:
        return [layer.origin for layer in self._layers]

    def define(self, definition: Definition, owner: object = None) -> None:
        """Defines the operator, or redefines it and drops what was written for another meaning."""
        for trait in definition.traits:
            trait.verify_schema(definition.schema)
        if definition.body is not None:
            body = Kernel(CATCH_ALL, definition.body, definition.origin)
            body.check(definition.schema, definition.traits)
        with contexts.lock:
            layers = [
                layer
                for layer in self._layers
                if layer.slot is not None or layer.owner is not owner
                if not layer.origin.is_reloaded_at(definition.origin)
            ]
            for index, layer in enumerate(layers):
                if layer.slot is not None and layer.written_for is None:
                    layers[index] = _adopted(layer, definition)
                elif definition.agrees_with(layer.written_for):
                    layers[index] = dataclasses.replace(layer, written_for=definition)
            self._warn_of_losses(definition, layers)
            layers.append(Layer(None, definition, definition.origin, owner))
            definitions = [layer.value for layer in reversed(layers) if layer.slot is None]
            self._commit(
                [
                    layer
                    for layer in layers
                    if layer.slot is None
                    or any(known.agrees_with(layer.written_for) for known in definitions)
                ]
            )

    def _warn_of_losses(self, definition: Definition, layers: list[Layer]) -> None:
        origin = definition.origin
        before = self.table.definition.origin if self.table else origin
        if before.module != origin.module:
            _warn(origin, f"{self.name} was defined at {before} and is replaced")
        dropped = [
            str(layer)
            for layer in _in_force(self._layers).values()
            if layer in layers and not definition.agrees_with(layer.written_for)
            if not (layer.origin.file == before.file and layer.origin.is_repeated_after(origin))
        ]
        if dropped:
            text = "has a new body or schema, so these are dropped; register them again"
            _warn(origin, f"{self.name} {text}: {', '.join(dropped)}")

    def register(self, slot: Slot, value: Any, origin: Origin, owner: object = None) -> None:
        """Puts a kernel, rule or interface in `slot`. It may come before the definition."""
        with contexts.lock:
            layer = Layer(slot, value, origin, owner)
            if self.table:
                layer = _adopted(layer, self.table.definition)
            old = _in_force(self._layers).get(slot)
            if isinstance(value, Kernel) and old and old.origin.module != origin.module:
                _warn(origin, f"{self.name}: {old} is replaced from another module")
            self._commit([*(other for other in self._layers if not layer.replaces(other)), layer])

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
        before, table = self._as_traced, self.table
        if not (before and table and before[1].matches(self._snapshot(table))):
            self.invalidate()

    def invalidate(self) -> None:
        """Makes all that may have traced this operator trace again."""
        self._as_traced = None
        if self.is_traced:
            self.is_traced = False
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
        elif layer.slot is not None and (
            not definition or definition.agrees_with(layer.written_for)
        ):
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


def _adopted(layer: Layer, definition: Definition) -> Layer:
    """The layer as one written for `definition`, which it must fit."""
    if layer.value is not None:
        _check(layer, definition)
    # The meaning is taken now, before a helper can change under the body. That takes time, and
    # can wait for what computes no values and so can't hide a fix.
    if layer.slot not in (Autocast, Cost):
        definition.meaning  # noqa: B018
    return dataclasses.replace(layer, written_for=definition)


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
        layer.value.check(schema, definition.traits)


def _warn(origin: Origin, text: str) -> None:
    warnings.warn_explicit(text, RedefinitionWarning, origin.file, origin.line, origin.module)
