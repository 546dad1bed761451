"""What jdispatch does inside IPython, so that operators follow edits as plain functions do.

A traced operator holds what its code read at the time: the helpers that it calls and the globals
that it names. A cell, or `%autoreload`, can replace those without registering anything.
"""

import ast
from collections.abc import Iterator
from typing import Any

from jdispatch.api.operators import entries
from jdispatch.base import ipython
from jdispatch.base.tracebacks import shorten
from jdispatch.errors import DispatchError
from jdispatch.registry import contexts
from jdispatch.registry.fingerprint import Reach, dotted_names


def install() -> None:
    """Hooks into the running shell, if there is one."""
    if shell := ipython.running_shell():
        shell.events.register("pre_execute", watcher.before_reloading)
        shell.events.register("post_execute", watcher.check)
        # A transformer sees each cell after `%autoreload` has acted and before the cell runs.
        shell.ast_transformers.append(watcher)
        # IPython would show the frame that raised, hidden or not.
        ipython.before_showing(DispatchError, shorten)


class _Reading:
    """What some operators' code reads, as it now is."""

    def __init__(self, functions: tuple[Any, ...]) -> None:
        self.functions, reach = functions, Reach(functions)
        self.digest, scope = reach.digest(), ipython.running_shell().user_global_ns
        self.globals = {
            names[0]: scope.get(names[0])
            for function in reach.functions
            if function.__globals__ is scope
            for names in dotted_names(function.__code__)
        }

    def matches(self, other: "_Reading") -> bool:
        is_kept = (value is other.globals.get(name) for name, value in self.globals.items())
        return self.digest == other.digest and all(is_kept)


class _Watcher(ast.NodeTransformer):
    def __init__(self) -> None:
        self._reading: _Reading | None = None

    def before_reloading(self) -> None:
        tables = [entry.table for entry in entries() if entry.is_traced]
        self._reading = _Reading(tuple(fn for table in tables if table for fn in table.functions))
        # Patching a module's functions one by one misses an edit to any but the last `def _`, and
        # loses the kernels of an edited operator.
        ipython.reload_in_full(origin.module for entry in entries() for origin in entry.origins)

    def check(self) -> None:
        """Invalidates the traces if something that they read was replaced since the last look."""
        if before := self._reading:
            self._reading = _Reading(before.functions)
            if not before.matches(self._reading):
                contexts.invalidate_traces()

    def visit_Module(self, cell: ast.Module) -> ast.AST:
        if ipython.has_autoreload():
            self.check()
        if self._reading and not self._reading.globals.keys().isdisjoint(_assigned(cell)):
            contexts.invalidate_traces()
        return self.generic_visit(cell) if self._reading and self._reading.functions else cell

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        """Most imports bind what a name already has, so only running one tells."""
        if getattr(node, "module", None) == "__future__":
            return node
        (check,) = ast.parse(f"__import__('sys').modules['{__name__}'].watcher.check()").body
        for part in ast.walk(check):
            ast.copy_location(part, node)
        return [node, check]

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


watcher = _Watcher()


def _assigned(node: ast.AST) -> Iterator[str]:
    """The global names that a cell assigns or defines."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)
