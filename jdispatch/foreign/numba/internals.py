"""All that jdispatch takes from `numba.core` and its like, which may change in any release."""

import ctypes
import dataclasses
import inspect
import os
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numba
from numba.core import (
    cgutils,
    codegen,
    compiler,
    compiler_machinery,
    environment,
    extending,
    imputils,
    ir,
    registry,
    targetconfig,
    typed_passes,
    utils,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.controlflow import CFGraph
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.typing import templates
from numba.cpython.listobj import ListInstance
from numba.np import arrayobj

from jdispatch.foreign.numba.vouching import is_trusted
from jdispatch.registry.fingerprint import is_installed

__all__ = [
    "CFGraph",
    "ListInstance",
    "arrayobj",
    "cgutils",
    "compiler",
    "compiler_machinery",
    "global_compiler_lock",
    "ir",
    "registry",
    "targetconfig",
    "templates",
    "typed_passes",
    "utils",
]

COMPILE_ERRORS = (NumbaError, UnsupportedBytecodeError)
# How the names of some symbols start.
ENVIRONMENT, ADDRESS = "_ZN08NumbaEnv", "numba.dynamic.globals"
UNRESOLVED = codegen.RuntimeLinker.PREFIX


class MemInfo(ctypes.Structure):
    """What Numba's runtime knows about an allocation."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("refct", "dtor", "info", "data", "size", "allocator")
    )


class Library(codegen.JITCodeLibrary):
    """Collects IR and leaves it as it is. Numba would optimize it and make machine code of it."""

    def add_llvm_module(self, module: Any) -> None:
        self._final_module.link_in(module)

    def finalize(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        return types.SimpleNamespace(set_env=lambda name, environment: None)

    def linked(self) -> Any:
        """A new module with this code and all that it calls."""
        module, libraries = self._final_module.clone(), [self]
        for library in libraries:
            if not isinstance(library, Library):
                module.link_in(library._get_module_for_linking(), preserve=True)
                continue
            callees = dict.fromkeys(library._linking_libraries)
            libraries += [callee for callee in callees if callee not in libraries]
            if library is not self:
                module.link_in(_mergeable(library._final_module), preserve=True)
        return _mergeable(module)

    _get_module_for_linking = linked


def _mergeable(module: Any) -> Any:
    """Lets each function reach a kernel by several ways, or be replaced there."""
    for function in module.functions:
        if not function.is_declaration and function.linkage.name in ("external", "linkonce_odr"):
            function.linkage = "weak_odr"
    return module


def lower(
    function: Any, signature: tuple[Any, ...], options: Mapping[str, Any], pipeline: type
) -> Any:
    """Types and lowers a function, and gives Numba's result."""
    target, flags, options = registry.cpu_target, compiler.Flags(), {**options, "nopython": True}
    local_types = options.pop("locals")
    target.options.parse_as_flags(flags, options)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    return compiler.compile_extra(
        target.typing_context, target.target_context, function, signature, None, flags,
        local_types, None, pipeline,
    )  # fmt: skip


def find_environment(symbol: str) -> Any:
    return environment.lookup_environment(symbol)


def load_symbols() -> None:
    """Makes all of Numba's own C functions known to LLVM."""
    registry.cpu_target.target_context.refresh()


def is_dispatcher(value: Any) -> bool:
    return isinstance(value, registry.CPUDispatcher)


def fixed_signatures(dispatcher: Any) -> tuple[Any, ...]:
    return () if dispatcher._can_compile else tuple(dispatcher.nopython_signatures)


def intrinsic_definition(value: Any) -> tuple[Any, dict[str, Any]] | None:
    """The function and the options that `numba.extending.intrinsic` made this of, if it did."""
    if not isinstance(value, extending._Intrinsic):
        return None
    return value._defn, {"prefer_literal": value._prefer_literal, **value._ctor_kwargs}


def overrides_bounds_checks() -> str | None:
    """How the program has overridden every function's `boundscheck`, if it has."""
    setting = numba.config.BOUNDSCHECK
    is_left_alone = setting is None or "NUMBA_BOUNDSCHECK" in os.environ
    return None if is_left_alone else "on" if setting else "off"


@dataclasses.dataclass(frozen=True)
class Extension:
    """Something that other code has taught Numba."""

    subject: Any
    """The callable or the attribute's name that brings it in. `None` for operators and casts."""
    code: Any
    template: Any = None
    """That of an `overload`, which knows the types that it has served."""

    @property
    def module(self) -> str:
        scope = getattr(self.code, "__globals__", {})
        return str(getattr(self.code, "__module__", None) or scope.get("__name__"))

    @property
    def is_editable(self) -> bool:
        return not is_installed(self.module)

    def may_be_anywhere(self) -> bool:
        """Whether code that has only Numba's own types may use it without naming it."""
        if self.subject is not None or self.template is None:
            return self.subject is None
        return any(map(_are_known, list(self.template._compiled_overloads)))


_extensions: list[Extension] = []
_serials: dict[Any, int] = {}
"""The order in which their functions were registered."""
_read: dict[int, int] = {}
_reading = threading.Lock()


def extensions() -> list[Extension]:
    """All that has been registered from outside Numba and jdispatch."""
    with _reading:
        for extension in (e for e in _new() if not is_trusted(e.module)):
            _serials.setdefault(extension.code, len(_extensions))
            _extensions.append(extension)
        return list(_extensions)


_outdated: list[Any] = []
"""Compiled overloads, which helpers that were compiled earlier still refer to."""


def renew_overloads() -> None:
    """Has the program's overloads compiled again, from their latest definitions and globals."""
    own = [e.template for e in extensions() if e.template and e.is_editable]
    if not own:
        return
    context = registry.cpu_target.typing_context
    registry.cpu_target.target_context.refresh()
    for template in own:
        _outdated.extend(template._impl_cache.values())
        template._impl_cache.clear()
        if isinstance(kind := context._lookup_global(template.key), numba.types.Function):
            context._remove_global(template.key)
            context._insert_global(template.key, type(kind)(_latest_first(kind.templates)))
    for listed in (*context._functions.values(), *context._attributes.values()):
        listed[:] = _latest_first(listed)


def _latest_first(listed: Sequence[Any]) -> list[Any]:
    """Numba takes the first template that fits, even if its `def` has been run again since."""
    ordered: list[Any] = []
    for template in listed:
        new = getattr(template, "_overload_func", None)
        is_own = inspect.isfunction(new) and not is_installed(new.__module__ or "")
        earlier = (i for i, old in enumerate(ordered) if is_own and _redefines(new, old))
        ordered.insert(next(earlier, len(ordered)), template)
    return ordered


def _redefines(new: Any, template: Any) -> bool:
    old = getattr(template, "_overload_func", None)
    if not inspect.isfunction(old) or _serials.get(new, -1) <= _serials.get(old, -1):
        return False
    ours, theirs = new.__code__, old.__code__
    is_beside = ours.co_filename == theirs.co_filename and new.__name__ in ("_", "<lambda>")
    return (new.__module__, new.__qualname__) == (old.__module__, old.__qualname__) and not (
        ours is theirs or (is_beside and ours.co_firstlineno != theirs.co_firstlineno)
    )


def _new() -> Iterator[Extension]:
    def unread(entries: list[Any]) -> list[Any]:
        new = entries[_read.get(id(entries), 0) :]
        _read[id(entries)] = _read.get(id(entries), 0) + len(new)
        return new

    typing, lowering = templates.builtin_registry, imputils.builtin_registry
    for target, kind in unread(typing.globals):
        for template in getattr(kind, "templates", ()):
            if code := getattr(template, "_overload_func", None):
                is_jitable = getattr(code, "__qualname__", "").startswith("register_jitable.")
                yield Extension(_subject(target), target if is_jitable else code, template)
    for template in unread(typing.attributes):
        if hasattr(template, "_overload_func") and _are_known([template.key]):
            yield Extension(template._attr, template._overload_func)
    for code, target, kinds in unread(lowering.functions):
        if code is not target and _are_known(kinds):  # An intrinsic's code is its own target.
            yield Extension(_subject(target), code)
    for wrapper, name, kinds in (*unread(lowering.getattrs), *unread(lowering.setattrs)):
        if _are_known(kinds):
            cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__))
            yield Extension(name, cells["real_impl"].cell_contents)
    for code, kinds in (*unread(lowering.casts), *unread(lowering.constants)):
        if _are_known(kinds):
            yield Extension(None, code)


def _subject(target: Any) -> Any:
    is_operator = getattr(target, "__module__", None) == "_operator" or target is bool
    return target if callable(target) and not is_operator else None


def _are_known(kinds: Any) -> bool:
    """Whether these are Numba's own types. No other gets into a record without a doubt."""
    return all(is_trusted((k if inspect.isclass(k) else type(k)).__module__) for k in kinds)
