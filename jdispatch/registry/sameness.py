"""Tells whether a registration has changed what an operator would be traced and compiled to.

Most that run again have not: a notebook's cell, or a function that sets an operator up. JAX can
only forget every program at once, so those must not count as changes. What is in doubt does.
"""

import types
from collections.abc import Collection
from typing import Any

from jdispatch.registry.fingerprint import dotted_names, fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, python_function
from jdispatch.registry.table import Table, code_digest
from jdispatch.schema import PLAIN


class Snapshot:
    """A table, and the state of all that its code reaches, at one moment.

    The parts whose ids are in `imported` count by identity alone. A module's are the bulk of all
    parts, and come again only with a reload, so digesting them would cost much and save nothing.
    """

    def __init__(self, table: Table, imported: Collection[int]) -> None:
        self._imported = imported
        # No id may come to mean another object, and a NumPy kernel's programs need it alive.
        self._kept: list[Any] = [table]
        definition = table.definition
        kernels = sorted(table.kernels.values(), key=lambda k: (k.platform or "", k.priority))
        self._state = (
            (definition.schema, definition.traits, definition.composite, definition.preferred),
            self._part(definition.body) if definition.composite else None,
            [
                (k.name, k.platform, k.priority, k.opt_in, self._part(k.fn), self._part(k.when))
                for k in kernels
            ],
            {rule: self._part(fn) for rule, fn in table.rules.items()},
            {
                interface: self._part(x) if type(x) is types.FunctionType else id(x)
                for interface, x in table.interfaces.items()
            },
        )

    def matches(self, other: "Snapshot") -> bool:
        return self._state == other._state

    def _part(self, part: Any) -> Any:
        if part is None or id(part) in self._imported:
            return id(part)
        function = python_function(part)
        if (options := getattr(part, "live_options", None)) is not None:
            return type(part), options, self._live(function)
        if isinstance(part, ForeignKernel) and "cpu" not in (part.platforms or ["cpu"]):
            return id(part)  # Its digest may need a toolchain that is not here.
        try:
            return type(part), code_digest(part), self._reached(function, set())
        except Exception:  # Whatever is wrong with it is reported if it is ever lowered.
            return object()

    def _live(self, fn: Any) -> Any:
        """A function that programs call as it is. One with the same variables can stand in."""
        if type(fn) is not types.FunctionType:
            return id(fn)
        variables = fn.__globals__, *(fn.__closure__ or ())
        defaults = [fingerprint(x) if isinstance(x, PLAIN) else id(x) for x in _defaults(fn)]
        return fingerprint(fn.__code__), list(map(id, variables)), defaults

    def _reached(self, fn: Any, seen: set[int]) -> Any:
        """The objects that `fn` names. Equal ones may still differ, as two empty logs do."""
        if type(fn) is not types.FunctionType or id(fn) in seen:
            return None if isinstance(fn, PLAIN) or id(fn) in seen else self._id(fn)
        seen.add(id(fn))
        named = [fn.__globals__.get(names[0]) for names in dotted_names(fn.__code__)]
        captured = [cell.cell_contents for cell in fn.__closure__ or ()]
        return [
            self._reached(x, seen)
            if getattr(x, "__globals__", fn.__globals__) is fn.__globals__
            else self._id(x)
            for x in (*named, *captured, *_defaults(fn))
        ]

    def _id(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)


def _defaults(fn: types.FunctionType) -> list[Any]:
    return [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
