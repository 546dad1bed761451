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
        watcher = _Watcher(shell)
        shell.events.register("pre_execute", watcher.before_reloading)
        # A transformer sees each cell after `%autoreload` has acted and before the cell runs.
        shell.ast_transformers.append(watcher)
        # IPython would show the frame that raised, hidden or not.
        ipython.before_showing(DispatchError, shorten)


class _Watcher:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._digest: str | None = None

    def before_reloading(self) -> None:
        self._digest = _traced_code().digest() if ipython.has_autoreload() else None
        # Patching a module's functions one by one misses an edit to any but the last `def _`, and
        # loses the kernels of an edited operator.
        ipython.reload_in_full(origin.module for entry in entries() for origin in entry.origins)

    def visit(self, cell: ast.AST) -> ast.AST:
        reach, before, self._digest = _traced_code(), self._digest, None
        is_edited = before not in (reach.digest(), None)
        read = {
            names[0]
            for function in reach.functions
            if function.__globals__ is self._shell.user_global_ns
            for names in dotted_names(function.__code__)
        }
        if is_edited or not read.isdisjoint(_assigned(cell)):
            contexts.invalidate_traces()
        return cell


def _traced_code() -> Reach:
    tables = [entry.table for entry in entries() if entry.is_traced]
    return Reach(tuple(function for table in tables if table for function in table.functions))


def _assigned(node: ast.AST) -> Iterator[str]:
    """The global names that a cell assigns or defines."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)
