"""Keeps traced code from baking in the state of an opaque instance unnoticed.

A NumPy kernel gets the live instance at run time. Code that runs at trace time gets a stand-in that
notes which attributes it reads; setting one of those later invalidates what was traced.
"""

import enum
import functools
import inspect
import numbers
import types
import weakref
from typing import Any

import jax
import numpy as np

from jdispatch.errors import ArgumentError
from jdispatch.registry import contexts
from jdispatch.schema import Role, Schema

_IMMUTABLE = (numbers.Number, str, bytes, type(None), enum.Enum, np.dtype, np.generic, jax.Array)

_reads: dict[int, set[str]] = {}
"""For each live instance, by id, the attributes that traced code has read."""


def is_handle(value: Any) -> bool:
    """Whether `value` is an instance of a registered class that is not a pytree."""
    return hasattr(type(value), "__jdispatch_class__") and jax.tree_util.all_leaves([value])


def watch_writes(cls: type) -> None:
    """Makes instances of `cls` report each change to an attribute that traced code has read."""
    for hook in ("__setattr__", "__delattr__"):
        plain = getattr(cls, hook)
        if not hasattr(plain, "reports_writes"):
            setattr(cls, hook, _reporting(plain))


def watched(schema: Schema, values: list[Any]) -> list[Any]:
    """The bound arguments, with a stand-in for each opaque instance."""
    roles = [argument.role for argument in schema.arguments]
    roles += [Role.OBJECT] * (len(values) - len(roles))
    return [
        jax.tree.map(_watch, value) if role is Role.OBJECT and _has_handle(value) else value
        for role, value in zip(roles, values)
    ]


def unwatched(value: Any) -> Any:
    return object.__getattribute__(value, "instance") if type(value) is _Watched else value


def _reporting(plain: Any) -> Any:
    @functools.wraps(plain)
    def write(self: Any, name: str, *value: Any) -> None:
        plain(self, name, *value)
        if name in _reads.get(id(self), ()):
            _reads[id(self)].clear()
            contexts.invalidate_traces()

    write.reports_writes = True  # type: ignore[attr-defined]
    return write


def _has_handle(value: Any) -> bool:
    return any(map(is_handle, jax.tree.leaves(value)))


def _watch(value: Any) -> Any:
    return _Watched(value) if is_handle(value) else value


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    return isinstance(value, (*_IMMUTABLE, type, types.FunctionType))


class _Watched:
    __slots__ = ("instance",)

    def __init__(self, instance: Any) -> None:
        object.__setattr__(self, "instance", instance)

    def __getattribute__(self, name: str) -> Any:
        instance = unwatched(self)
        member = inspect.getattr_static(instance, name, None)
        if isinstance(member, property):
            return member.__get__(self)
        value = getattr(instance, name)
        if inspect.ismethod(value):
            # A method reads the state through the stand-in too.
            return types.MethodType(value.__func__, self) if value.__self__ is instance else value
        if id(instance) not in _reads:
            _reads[id(instance)] = set()
            if type(instance).__weakrefoffset__:
                weakref.finalize(instance, _reads.pop, id(instance))
        _reads[id(instance)].add(name)
        if is_handle(value):
            return _Watched(value)
        if isinstance(value, np.ndarray) and value.base is None:
            value.flags.writeable = False  # A write in place now fails; assigning anew is seen.
        if not _is_immutable(value) or (isinstance(value, np.ndarray) and value.base is not None):
            raise ArgumentError(
                f"traced code reads `{name}` of a {type(instance).__name__}, a "
                f"{type(value).__name__} that could change unseen by a compiled program. Read it "
                "in a `jd.numpy_kernel`, keep a tuple or a JAX array, or make the class a pytree"
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise ArgumentError(
            f"traced code sets `{name}` of a {type(unwatched(self)).__name__}, which would happen "
            "once and not at each call. Do it in the `jd.numpy_kernel` of a `SideEffect` operator"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)

    def __len__(self) -> int:
        return self.__len__()

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __bool__(self) -> bool:
        return True
