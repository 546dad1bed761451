"""Digests that are complete or refused.

`fingerprint` does its best with anything. What Numba's compiler runs or embeds goes through
`vouch`, which gives up at the first thing whose behaviour its digest might not determine.
"""

import copyreg
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jdispatch.registry.fingerprint import Walk, captured, dotted_names, reached

# The toolchain has the version or the text of each, so their contents count by name.
_TRUSTED = tuple(f"{name}." for name in (
    "numba", "llvmlite", "numpy", "jdispatch.simd", "jdispatch.foreign.llvm",
    "jdispatch.foreign.numba", "builtins", "math", "cmath", "operator", "_operator", "random",
    "functools", "_functools", "itertools", "collections", "_collections", "enum", "typing",
    "dataclasses", "contextlib", "abc", "types", "numbers", "copyreg", "struct", "_struct", "heapq",
    "_heapq", "reprlib",
))  # fmt: skip
_READS_THE_WORLD = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
# Numba keeps what these compile, with the globals that it had then.
_COMPILES = frozenset({"compile_internal", "compile_subroutine"})


class Doubt(Exception):
    """Names something that no digest can stand for."""


def vouch(value: Any) -> str:
    """A digest of all that `value` is and does, or `Doubt`."""
    return _Vouching(value).digest()


def is_trusted(module: Any) -> bool:
    return f"{module}.".startswith(_TRUSTED)


def trusted_name(value: Any) -> str | None:
    """The name under which a trusted module holds this function, class or other callable."""
    module = getattr(value, "__module__", None) or type(value).__module__
    while callable(value) and is_trusted(module):
        members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
        if names := [name for name, member in members if member is value]:
            return f"{module}.{min(names)}"
        module = module.rpartition(".")[0]
    return None


def is_numba_type(kind: type) -> bool:
    return any(base.__module__ == "numba.core.types.abstract" for base in kind.__mro__)


def describe(value: Any) -> str:
    name = getattr(value, "__name__", None)
    return f"`{name}`" if isinstance(name, str) else f"a `{type(value).__name__}` object"


class _Vouching(Walk):
    def _describe(self, value: Any) -> tuple[str, Iterable[Any]]:
        if isinstance(value, types.ModuleType) and not is_trusted(value.__name__):
            raise Doubt(f"the module {describe(value)} as a whole")
        name = trusted_name(value)
        return (name, ()) if name else super()._describe(value)

    def _function(self, fn: types.FunctionType) -> tuple[str, Iterable[Any]]:
        module = fn.__globals__.get("__name__", "")
        own = fn.__code__, fn.__defaults__, fn.__kwdefaults__, *captured(fn).values()
        if is_trusted(module):
            return module, own
        builtins = {names[0] for names in dotted_names(fn.__code__)} - fn.__globals__.keys()
        if (
            module.partition(".")[0] in sys.stdlib_module_names
            or builtins & _READS_THE_WORLD
            or not _keeps_to_itself(fn.__code__)
        ):
            raise Doubt(describe(fn))
        return "function", (*own, vars(fn), *reached(fn))

    def _class(self, cls: type) -> tuple[str, Iterable[Any]]:
        is_in_c = not isinstance(vars(cls).get("__module__"), str)
        is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
        if is_trusted(cls.__module__):
            if is_in_c:
                return f"{cls.__module__}.{cls.__qualname__}", ()
        elif is_in_c or is_standard or is_numba_type(cls):
            raise Doubt(describe(cls))
        return f"class {cls.__name__}", (type(cls), cls.__bases__, *self._members(cls))

    def _instance(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        is_array = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
        is_method = kind in (types.MethodType, property, staticmethod, classmethod)
        if is_array or is_method or (package == "llvmlite" and kind.__str__ is not object.__str__):
            return super()._instance(value)
        if kind is functools.cached_property:
            return "cached_property", (value.func,)
        if is_numba_type(kind):
            return "type", (kind, value.key)
        # What Numba has wrapped holds compiled code.
        if package in ("numba", "jdispatch") and callable(value):
            raise Doubt(describe(value))
        try:
            reducer = copyreg.dispatch_table.get(kind)
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # Locks, files and the like refuse, each with an error of its choice.
            raise Doubt(describe(value)) from None
        if isinstance(state, str) or kind is np.ufunc:  # All that is known of it is its name.
            raise Doubt(describe(value))
        return "object", (kind, *(list(s) if isinstance(s, Iterator) else s for s in state))


@functools.lru_cache(maxsize=4096)
def _keeps_to_itself(code: types.CodeType) -> bool:
    """Whether the code imports only what is trusted, and has Numba compile nothing."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            imported = [f"{step.argval}.{name}" for name in names.argval or [""]]
            if level.argval or not all(map(is_trusted, imported)):
                return False
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return _COMPILES.isdisjoint(code.co_names) and all(map(_keeps_to_itself, inner))
