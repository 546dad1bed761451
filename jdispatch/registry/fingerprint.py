"""Digests of what a callable would compute, equal in every process and wherever its code stands.

A digest covers bytecode, defaults, closure values, and the globals, helpers and classes that these
reach. It stops at installed libraries, which count by name and version. So it can miss a change:
it names and compares things, and never decides alone whether machine code is reused.
"""

import collections
import contextlib
import copyreg
import ctypes
import dis
import functools
import hashlib
import os
import sys
import sysconfig
import threading
import types
from _ctypes import CFuncPtr
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jdispatch.schema import is_key

_ATOMS = (type(None), bool, float, complex, str, bytes, range, type(...))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# What a class holds besides its behaviour: positions in the source, and caches.
_CLASS_NOISE = {
    "__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__",
    "__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl",
}  # fmt: skip
_TRANSPARENT_WRAPPERS = {"PjitFunction", "_lru_cache_wrapper", "staticmethod", "classmethod"}
_asking = threading.local()


def fingerprint(fn: Any) -> str:
    """A hexadecimal digest of `fn`, which may be any callable or any value.

    An object with a `__jdispatch_fingerprint__()` method is represented by what that returns.
    """
    return Walk(fn).digest()


class Walk:
    """Feeds everything reachable from one value to a hash, breadth first."""

    def __init__(self, root: Any) -> None:
        self._queue = collections.deque([root])
        # The objects are held so that no id is used twice.
        self._seen: dict[int, tuple[int, Any]] = {}
        # Installed packages whose code is read all the same, because kernels come from them.
        self._read: set[str] = set()
        self._found_function = False

    def digest(self) -> str:
        digest = hashlib.sha256()
        while self._queue:
            label, parts = self._describe(self._queue.popleft())
            before = len(self._queue)
            self._queue.extend(parts)
            digest.update(f"{len(self._queue) - before} {len(label)} {label}".encode())
        return digest.hexdigest()

    def _describe(self, value: Any) -> tuple[str, Iterable[Any]]:
        """What the value is in itself, and the values that it holds."""
        kind = type(value)
        if kind is int:
            return hex(value), ()
        if kind in _ATOMS:
            return ascii(value), ()
        if kind is tuple:
            return "tuple", value
        if kind in (set, frozenset):
            return "set", sorted(value, key=_rank)
        if isinstance(value, np.dtype):
            return repr(value), ()
        if isinstance(value, types.CodeType):
            return _code_digest(value), ()
        if id(value) in self._seen:
            return f"seen {self._seen[id(value)][0]}", ()
        self._seen[id(value)] = len(self._seen), value
        if kind is list:
            return "list", value
        if kind is dict or kind is types.MappingProxyType:
            return "dict", list(value.items())
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, types.ModuleType):
            return f"module {_release(value.__name__)}", ()
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _function(self, fn: types.FunctionType) -> tuple[str, Iterable[Any]]:
        module = fn.__globals__.get("__name__") or ""
        if not self._found_function or hasattr(fn, "__jdispatch_helper__"):
            self._read.add(_package(module))
        self._found_function = True
        cells = captured(fn).values()
        if self._is_library(module):
            # A library's wrapper, such as the result of `jax.vmap`, may hold the user's function.
            return f"{_release(module)} {fn.__code__.co_qualname}", filter(callable, cells)
        return "function", (
            fn.__code__, fn.__defaults__, fn.__kwdefaults__, getattr(fn, "__jdispatch_helper__", 0),
            *cells, *reached(fn),
        )  # fmt: skip

    def _class(self, cls: type) -> tuple[str, Iterable[Any]]:
        if self._is_library(cls.__module__):
            return f"{_release(cls.__module__)} {cls.__qualname__}", ()
        if _package(type(cls).__module__) == "numba" and "class_type" in vars(cls):
            return f"jitclass {vars(cls)['class_type'].struct}", cls.__bases__
        return f"class {cls.__name__}", (cls.__bases__, *self._members(cls))

    def _members(self, cls: type) -> list[tuple[str, Any]]:
        return [item for item in vars(cls).items() if item[0] not in _CLASS_NOISE]

    def _instance(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind = type(value)
        if hasattr(kind, "__jdispatch_fingerprint__"):
            return "own", (_own_fingerprint(value),)
        if isinstance(value, jax.core.Tracer):
            return f"tracer {value.aval}", ()
        if isinstance(value, jax.Array):
            if value.is_deleted():
                return "donated", ()
            with jax.ensure_compile_time_eval():
                numbers = jax.random.key_data(value) if is_key(value.dtype) else value
            return str(value.dtype), (np.asarray(numbers),)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            data = hashlib.sha256(value.tobytes()).hexdigest()
            return f"{kind.__name__} {value.dtype!r} {value.shape} {data}", ()
        if isinstance(value, types.MethodType):
            return "method", (value.__func__, value.__self__)
        if isinstance(value, property):
            return "property", (value.fget, value.fset)
        if isinstance(value, CFuncPtr):
            return f"address {ctypes.cast(value, ctypes.c_void_p).value}", ()
        if _package(kind.__module__) == "numba" and callable(value):
            # Dispatchers, intrinsics and ufuncs hold compiled code and identifiers of the process.
            source = getattr(value, "py_func", None) or getattr(value, "__wrapped__", None)
            if source is not None:
                self._read.add(_package(source.__module__ or ""))
                options = getattr(value, "targetoptions", None), repr(getattr(value, "locals", ""))
                return kind.__name__, (source, *options)
        if _package(kind.__module__) == "numba":
            return f"{kind.__name__} {getattr(value, 'name', '')}", ()
        if _package(kind.__module__) == "llvmlite" and kind.__str__ is not object.__str__:
            return f"{kind.__name__} {value}", ()  # Its state changes when it is first printed.
        if kind.__name__ in _TRANSPARENT_WRAPPERS:
            return kind.__name__, (value.__wrapped__,)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # Locks, files and the like refuse, each with an error of its choice.
            return _name(value), ()
        if isinstance(state, str):
            return f"{_name(value)} {state}", ()
        return "object", (kind, *(list(s) if isinstance(s, Iterator) else s for s in state[1:]))

    def _is_library(self, module: str) -> bool:
        package = _package(module)
        if package in ("jax", "jaxlib", "numpy", "numba", "jdispatch"):
            return True
        return package not in self._read and is_installed(package)


class Reach(Walk):
    """A walk that keeps to code and plain constants, so it is quick whatever data is in scope."""

    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.functions: list[types.FunctionType] = []
        """Those that `digest` came across."""

    def _describe(self, value: Any) -> tuple[str, Iterable[Any]]:
        if type(value) is types.FunctionType:
            self.functions.append(value)
        is_followed = callable(value) or type(value) in (*_ATOMS, int, tuple, types.CodeType)
        return super()._describe(value) if is_followed else ("data", ())


def _rank(item: Any) -> str:
    """Orders a set's items in the same way in every process, without following a way back to it."""
    if isinstance(item, tuple):
        return str([_rank(part) for part in item])
    if isinstance(item, frozenset):
        return str(sorted(map(_rank, item)))
    if isinstance(item, types.FunctionType):
        return _code_digest(item.__code__)
    return repr(item) if isinstance(item, (*_ATOMS, int, np.generic, np.dtype)) else _name(item)


def _name(value: Any) -> str:
    name = getattr(value, "__name__", None) or getattr(value, "name", "")
    return f"{type(value).__qualname__} {name if isinstance(name, str) else ''}"


def _own_fingerprint(value: Any) -> Any:
    """Asks an object for its digest, unless it is already working that out and reached itself."""
    active = vars(_asking).setdefault("active", set())
    if id(value) in active:
        return "recursive"
    active.add(id(value))
    try:
        return value.__jdispatch_fingerprint__()
    finally:
        active.remove(id(value))


def captured(fn: types.FunctionType) -> dict[str, Any]:
    """The variables that `fn` closes over, if they have a value yet."""
    values = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def _package(module: str) -> str:
    return module.partition(".")[0]


def _release(module: str) -> str:
    # Not `getattr`: some packages warn from a module's `__getattr__` when asked for this.
    names = getattr(sys.modules.get(_package(module)), "__dict__", {})
    return f"{module} {names.get('__version__', '')}"


def is_installed(module: str) -> bool:
    """Whether the module is of the standard library or of an installed package."""
    package = _package(module)
    if package in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return package != "__main__" and (in_packages or file.startswith(_STANDARD_LIBRARY + os.sep))


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> str:
    arity = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    flags = code.co_flags & ~0x10  # Whether the function is nested changes nothing.
    body = code.co_code, code.co_exceptiontable, code.co_consts
    return Walk((sys.implementation.cache_tag, arity, names, flags, body)).digest()


@functools.lru_cache(maxsize=4096)
def dotted_names(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Each global or captured name that the code loads, with the attributes read from it."""
    chains: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            chains.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    inner = [dotted_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple(dict.fromkeys([*map(tuple, chains), *(c for names in inner for c in names)]))


def reached(fn: types.FunctionType) -> Iterator[Any]:
    """The globals that `fn` names, followed through modules."""
    scope = collections.ChainMap(captured(fn), fn.__globals__)
    for first, *attributes in dotted_names(fn.__code__):
        value = scope.get(first)
        while attributes and isinstance(value, types.ModuleType):
            value = getattr(value, attributes.pop(0), None)
        yield value
        if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
            # The module goes by another name from here on, so any attribute may be meant.
            yield [vars(value).get(name) for name in fn.__code__.co_names]
