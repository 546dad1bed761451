"""Keeps a compiled program from holding the old state of an object that was an argument.

Traced code gets the object itself. Until some does, a change to the object concerns no program.

- An instance of a registered class, a handle, reports which attributes traced code reads and when
  one of them is set. That reaches even a jitted function that has the handle in its closure.
- Any other object that can change is digested, and each call compares the digests.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jdispatch.errors import ArgumentError
from jdispatch.registry import carried, contexts
from jdispatch.registry.fingerprint import fingerprint

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type(jax.jit(abs)))
_VALUES = (numbers.Number, str, bytes, type(None), enum.Enum, np.dtype, np.generic, jax.Array)
_INEXACT = (float, complex, np.generic)
_MISSING = object()


@dataclasses.dataclass
class _Record:
    """What traced code has seen of one object."""

    reads: dict[str, Any] = dataclasses.field(default_factory=dict)
    digest: str | None = None
    version: int = 0


_records: dict[int, _Record] = {}
_hooks: collections.Counter[type] = collections.Counter()
_unhooked: dict[type, Any] = {}


class _Scope(threading.local):
    watched: frozenset[int] = frozenset()
    """The handles, by id, that the traced code running in this thread was given."""
    cleanup: contextlib.ExitStack


_scope = _Scope()


def is_handle(value: Any) -> bool:
    """Whether `value` is an instance of a registered class that its author made no pytree."""
    cls = type(value)
    return cls in carried.CLASSES or (
        hasattr(cls, "__jdispatch_class__") and jax.tree_util.all_leaves([value])
    )


def exact(value: Any) -> Any:
    """A key for a static value, which must be kept alive for as long as its key is.

    It tells apart what `==` does not: 1 from 1.0 and True, 0.0 from -0.0, and an object from what
    it was before a change.
    """
    if isinstance(value, _INEXACT):
        return type(value), repr(value)
    if _can_change(value):
        return id(value), _version(value)
    return type(value), value


@contextlib.contextmanager
def traced_on(values: Any) -> Iterator[None]:
    """Notes what the code in the block, which JAX traces, can see of the objects in `values`."""
    objects = list(filter(_can_change, jax.tree.leaves(values, is_leaf=is_handle)))
    with contextlib.ExitStack() as cleanup:
        if objects:
            cleanup.callback(vars(_scope).update, {"watched": _scope.watched, **vars(_scope)})
            _scope.cleanup = cleanup
            for value in objects:
                _watch(value)
        yield


def report_writes(cls: type) -> None:
    """Makes instances of `cls` report each change to an attribute that traced code has read."""
    for hook in ("__setattr__", "__delattr__"):
        plain = getattr(cls, hook)
        if not hasattr(plain, "reports_writes"):
            setattr(cls, hook, _reporting(plain))


def _can_change(value: Any) -> bool:
    """A class that hashes by value vouches for its instances. Code counts as under `jax.jit`."""
    if type(value) in (int, bool, str):
        return False
    if is_handle(value):
        return True
    if type(value).__hash__ is object.__hash__:
        return not isinstance(value, (*_CODE, jax.Ref, jax.Device))
    try:
        hash(value)
    except TypeError:
        return not isinstance(value, np.ndarray | jax.Array | jax.Ref)  # Those are operands.
    return False


def _version(value: Any, outer: tuple[int, ...] = ()) -> int:
    """How often the digest of `value` has changed. Also finds writes that were not reported."""
    record = _records.get(id(value))
    if record is None or id(value) in outer:
        return 0
    if _scope.watched:
        with _unwatched():
            return _version(value, outer)
    for name, old in list(record.reads.items()):
        if not _is_same(old, _attribute(value, name)):
            record.reads.clear()
            contexts.invalidate_traces()
            break
        if id(old) in _records:
            _version(old, (*outer, id(value)))
    if record.digest and record.digest != (digest := fingerprint(value)):
        record.digest, record.version = digest, record.version + 1
    return record.version


def _watch(value: Any) -> None:
    if id(value) in _scope.watched:
        return
    _version(value)
    if id(value) not in _records:
        _records[id(value)] = _Record()
        if type(value).__weakrefoffset__:
            weakref.finalize(value, _records.pop, id(value), None)
    if not is_handle(value) or isinstance(value, carried.CONTAINERS):
        # Afterwards, since the code may fill a cache that the object has.
        _scope.cleanup.callback(_note_digest, value)
    if is_handle(value):
        _scope.cleanup.enter_context(_reporting_reads(type(value)))
        _scope.watched |= {id(value)}


def _note_digest(value: Any) -> None:
    with _unwatched():
        _records[id(value)].digest = fingerprint(value)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    watched, _scope.watched = _scope.watched, frozenset()
    try:
        yield
    finally:
        _scope.watched = watched


@contextlib.contextmanager
def _reporting_reads(cls: Any) -> Iterator[None]:
    """Only while something is traced, so that a NumPy kernel reads attributes at full speed."""
    with contexts.lock:
        if not _hooks[cls]:
            _unhooked[cls] = vars(cls).get("__getattribute__")
            cls.__getattribute__ = functools.partialmethod(_read, cls.__getattribute__)
        _hooks[cls] += 1
    try:
        yield
    finally:
        with contexts.lock:
            _hooks[cls] -= 1
            if not _hooks[cls]:
                del _hooks[cls], cls.__getattribute__
                if own := _unhooked.pop(cls):
                    cls.__getattribute__ = own


def _read(instance: Any, plain: Any, name: str) -> Any:
    if id(instance) not in _scope.watched or isinstance(
        inspect.getattr_static(instance, name, None), property
    ):
        return plain(instance, name)  # What a property reads comes by here in its turn.
    with _unwatched():
        value = _attribute(instance, name)
    if is_handle(value):
        _watch(value)
    else:
        if isinstance(value, np.ndarray) and value.base is None:
            value.flags.writeable = False  # A write in place now fails; assigning anew is seen.
        if not _is_immutable(value):
            raise ArgumentError(
                f"traced code reads `{name}` of a {type(instance).__name__}, a "
                f"{type(value).__name__} that could change unseen by a compiled program. Read it "
                "in a `jd.numpy_kernel`, keep a tuple or a JAX array, or make the class a pytree"
            )
    _records[id(instance)].reads[name] = value
    return plain(instance, name)


def _attribute(instance: Any, name: str) -> Any:
    """Of a method its function, which does not keep the instance alive."""
    value = getattr(instance, name, _MISSING)
    return (
        value.__func__ if type(value) is types.MethodType and value.__self__ is instance else value
    )


def _reporting(plain: Any) -> Any:
    @functools.wraps(plain)
    def write(self: Any, name: str, *value: Any) -> None:
        if id(self) in _scope.watched:
            raise ArgumentError(
                f"traced code sets `{name}` of a {type(self).__name__}, which would happen once "
                "and not at each call. Do it in the `jd.numpy_kernel` of a `SideEffect` operator"
            )
        plain(self, name, *value)
        if (record := _records.get(id(self))) and name in record.reads:
            _version(self)

    write.reports_writes = True  # type: ignore[attr-defined]
    return write


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, np.ndarray):
        return value.base is None and not value.flags.writeable
    return value is _MISSING or isinstance(value, _VALUES + _CODE)


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, np.ndarray) and new.base is None and fingerprint(old) == fingerprint(new):
        new.flags.writeable = False  # It takes the place of one that traced code has read.
        return True
    if isinstance(old, jax.Array):
        is_comparable = not (isinstance(old, jax.core.Tracer) or old.is_deleted())
        return is_comparable and old.aval == new.aval and fingerprint(old) == fingerprint(new)
    return isinstance(old, (*_VALUES, frozenset)) and exact(old) == exact(new)
