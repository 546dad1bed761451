"""What jdispatch does inside IPython, so that operators follow edits as plain functions do.

A traced operator holds what its code read at the time: the helpers that it calls and the globals
that it names. A cell, or `%autoreload`, can replace those without registering anything.
"""

import ast
from collections.abc import Iterator
from typing import Any

from jdispatch.api.operators import OPERATORS
from jdispatch.base.tracebacks import shorten
from jdispatch.errors import DispatchError
from jdispatch.registry import contexts
from jdispatch.registry.fingerprint import Reach, dotted_names
from jdispatch.registry.origin import running_shell


def install() -> None:
    """Hooks into the running shell, if there is one."""
    if shell := running_shell():
        watcher = _Watcher(shell)
        shell.events.register("pre_execute", watcher.before_reloading)
        # A transformer sees each cell after `%autoreload` has acted and before the cell runs.
        shell.ast_transformers.append(watcher)
        DispatchError._render_traceback_ = _render_traceback  # type: ignore[attr-defined]


def _render_traceback(error: DispatchError) -> list[str]:
    """IPython would show the frame that raised, hidden or not."""
    shorten(error)
    formatter = running_shell().InteractiveTB
    return formatter.structured_traceback(type(error), error, error.__traceback__)


class _Watcher:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._digest: str | None = None

    def before_reloading(self) -> None:
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        self._digest = _traced_code().digest() if magics else None
        # IPython 9 patches a module's changed functions one by one, which misses an edit to any
        # but the last `def _` and loses the kernels of an edited operator. It reloads in full a
        # module whose old source it lacks.
        if patcher := magics and getattr(magics._reloader, "deduper_reloader", None):
            entries = [operator._entry for operator in list(OPERATORS.values())]
            modules = {origin.module for entry in entries for origin in entry.origins}
            patcher.source_by_modname.update(dict.fromkeys(modules, ""))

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
    entries = [operator._entry for operator in list(OPERATORS.values())]
    tables = [entry.table for entry in entries if entry.is_traced]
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
