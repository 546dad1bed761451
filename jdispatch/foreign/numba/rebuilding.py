"""Makes functions of a kernel's record again."""

import types
from typing import Any

from jdispatch.foreign.numba.record import CELL, DEFAULTS, KEYWORD_DEFAULTS, Kind, Node

_DEFAULTS = DEFAULTS, KEYWORD_DEFAULTS


class Rebuilder:
    """Gives plain Python functions. Subclasses say what else a helper or a value becomes."""

    def __init__(self) -> None:
        self._built: dict[Node, Any] = {}

    def kernel(self, node: Node) -> Any:
        function = self.empty(node)
        self.fill(function, node)
        return function

    def empty(self, node: Node) -> types.FunctionType:
        """A function without the values that it names, which may refer back to it."""
        source = node.value
        cells = tuple(types.CellType() for _ in source.__code__.co_freevars)
        defaults, keywords = (self._part(node.parts[name]) for name in _DEFAULTS)
        function = types.FunctionType(
            source.__code__, self.scope(node), source.__name__, defaults, cells
        )
        function.__kwdefaults__ = dict(keywords) or None
        return function

    def fill(self, function: types.FunctionType, node: Node) -> None:
        values = {n: self._part(p) for n, p in node.parts.items() if n not in _DEFAULTS}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if CELL + name in values:
                cell.cell_contents = values.pop(CELL + name)
        function.__globals__.update(values)

    def scope(self, node: Node) -> dict[str, Any]:
        """The globals of a function, before the recorded ones are added."""
        return dict(node.value.__globals__)

    def helper(self, node: Node) -> Any:
        function = self._built[node] = self.empty(node)
        self.fill(function, node)
        return function

    def value(self, node: Node) -> Any:
        return node.value

    def _part(self, node: Node) -> Any:
        if node in self._built:
            return self._built[node]
        if node.kind is Kind.FUNCTION:
            return self.helper(node)
        if node.kind not in (Kind.TUPLE, Kind.MODULE):
            return self.value(node)
        parts = {name: self._part(part) for name, part in node.parts.items()}
        if all(parts[name] is part.value for name, part in node.parts.items()):
            return node.value
        if node.kind is Kind.TUPLE:
            return tuple.__new__(type(node.value), parts.values())
        module = types.ModuleType(node.value.__name__)
        vars(module).update(vars(node.value), **parts)
        return module
