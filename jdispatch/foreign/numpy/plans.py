"""The plans that the handler can find, and how long each stays there.

A program names its plan by a number, which keeps nothing alive. So the kernel and every executable
hold a `Lease`, and the plan goes once the last of them has gone and no program is still running.
"""

import secrets
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import jax

by_key: dict[int, Any] = {}

_lock = threading.RLock()
_leases: weakref.WeakValueDictionary[Hashable, "Lease"] = weakref.WeakValueDictionary()
_retiring: dict[int, list[jax.Array]] = {}
"""The keys that have no lease, each with the results that were being computed when it ended."""


class Lease:
    def __init__(self, key: int) -> None:
        self.key = key
        weakref.finalize(self, _retire, key).atexit = False

    def __call__(self) -> None:
        """JAX holds on to it as a host callback, which must be callable."""


def lease(plan: Any, identity: Hashable, key: int | None) -> Lease:
    """A lease on `plan`, or on one of the same `identity`. No `key` means a random one."""
    with _lock:
        _sweep()
        if known := _leases.get(identity):
            return known
        key = secrets.randbits(60) if key is None else key
        while key in by_key:  # Equal code may close over different objects.
            key += 1
        by_key[key] = plan
        _leases[identity] = new = Lease(key)
        return new


def _retire(key: int) -> None:
    _retiring[key] = list(filter(_is_pending, jax.live_arrays("cpu")))
    _sweep()


def _sweep() -> None:
    for key, results in list(_retiring.items()):
        if not any(map(_is_pending, results)) and _retiring.pop(key, None) is not None:
            del by_key[key]


def _is_pending(result: Any) -> bool:
    return not result.is_deleted() and not result.is_ready()
