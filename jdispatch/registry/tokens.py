"""The 16 bytes that stand for a handle while a program runs, and the way back to the instance.

A token is random, so one that outlives its instance finds nothing, and never another instance.

Nothing tells when XLA is done with a token that a kernel made. So a `Maker` keeps only its latest
instances, and the arrays that one was made from travel with its token, to make it again if need be.
"""

import collections
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

TYPE = jax.ShapeDtypeStruct((4,), np.uint32)
_SIZE, _ALIGNMENT = 16, 64
_LEAST_KEPT = 4

_instances: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_memory: dict[int, tuple[np.ndarray, dict[str, Any]]] = {}
"""By the id of a live instance, its token's memory and the array interface of that."""
_makers: weakref.WeakValueDictionary[bytes, "Maker"] = weakref.WeakValueDictionary()


class FreedError(ReferenceError):
    """A token has outlived its instance."""


class _Owner:
    """The base of a token's array. XLA holds an aligned array, uncopied, until its run ends."""

    __slots__ = ("__array_interface__", "instance", "memory")

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.memory, self.__array_interface__ = _memory.get(id(instance)) or _enter(instance)


def token_of(instance: Any) -> np.ndarray:
    """An array that keeps `instance` alive."""
    return np.asarray(_Owner(instance))


def owner_of(token: Any) -> Any:
    """The instance, if `token` is the very array that `token_of` returned; else `None`."""
    base = token.base if type(token) is np.ndarray else None
    return base.instance if type(base) is _Owner else None


def find(token: np.ndarray, origin: Sequence[Any] | None, release: bool = False) -> Any:
    """The instance. With `release`, its maker leaves it to the caller to keep it alive."""
    key = token.tobytes()
    if (instance := _instances.get(key)) is not None:
        return instance
    if origin is None or (maker := _makers.get(key[_SIZE // 2 :])) is None:
        raise FreedError("the handle has been freed; keep it for as long as you use its arrays")
    return maker.find(key, origin, release)


class Maker:
    """The instances that one kernel has made. `remake` runs that kernel on an origin's arrays."""

    def __init__(self, remake: Callable[[Sequence[Any]], Any]) -> None:
        self._remake, self._name = remake, os.urandom(_SIZE // 2)
        self._kept: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
        self._capacity = _LEAST_KEPT
        self._lock = threading.RLock()
        _makers[self._name] = self

    def add(self, instance: Any) -> np.ndarray:
        key = os.urandom(_SIZE // 2) + self._name
        self._keep(key, instance)
        return np.frombuffer(key, TYPE.dtype)

    def find(self, key: bytes, origin: Sequence[Any], release: bool) -> Any:
        with self._lock:
            instance = self._kept.pop(key, None) if release else self._kept.get(key)
        if instance is None:
            self._capacity += 1  # So it grows to what the programs have in use at once.
            instance = self._remake(origin)
        if release:
            return _instances.setdefault(key, instance)
        self._keep(key, instance)
        return instance

    def _keep(self, key: bytes, instance: Any) -> None:
        with self._lock:
            self._kept[key] = instance
            self._kept.move_to_end(key)
            if len(self._kept) > self._capacity:
                self._kept.popitem(last=False)


def _enter(instance: Any) -> tuple[np.ndarray, dict[str, Any]]:
    key, block = os.urandom(_SIZE), np.empty(_SIZE + _ALIGNMENT, np.uint8)
    token = block[-block.ctypes.data % _ALIGNMENT :][:_SIZE].view(TYPE.dtype)
    token[:] = np.frombuffer(key, TYPE.dtype)
    token.flags.writeable = False
    _instances[key] = instance
    weakref.finalize(instance, _memory.pop, id(instance), None)
    return _memory.setdefault(id(instance), (token, token.__array_interface__))
