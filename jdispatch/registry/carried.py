"""Handles as values that a program carries at run time, so that a new instance compiles nothing.

A handle's class is a pytree whose one leaf is a token. Where that leaf is traced, a `Carried`
stands in the handle's place, and only a NumPy kernel gets the instance back.
"""

import collections
import contextlib
import inspect
import types
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jdispatch.base import compat
from jdispatch.errors import ArgumentError
from jdispatch.registry import tokens

CONTAINERS = (list, dict, set, bytearray, collections.deque, np.ndarray)
"""A handle that derives from one of these has state that is not in its attributes."""
CLASSES: set[type] = set()
"""Those whose instances flatten to a token. JAX has no way to take a pytree's registration back."""

_PROBED = frozenset({"aval", "dtype", "shape"})
"""What JAX and jdispatch ask of any argument, to tell whether it is an array."""


class _NoAttributeError(ArgumentError, AttributeError):
    pass


class Carried:
    """A traced handle. Its methods run, so that they can pass it on, but it has no state."""

    __slots__ = ("_jd_class", "_jd_origin", "_jd_token")
    _jd_class: type
    _jd_token: Any
    _jd_origin: Sequence[Any] | None
    """If a kernel in this program made the instance, that kernel's operands."""

    def __init__(self, cls: type, token: Any, origin: Sequence[Any] | None = None) -> None:
        object.__setattr__(self, "_jd_class", cls)
        object.__setattr__(self, "_jd_token", token)
        object.__setattr__(self, "_jd_origin", origin)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._jd_class

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(self._jd_class, name, None)
        if isinstance(member, types.FunctionType | property | staticmethod | classmethod):
            return member.__get__(self, self._jd_class)
        is_probe = name in _PROBED or name.startswith("__")
        raise (_NoAttributeError if is_probe else ArgumentError)(_no_state(self, f"read `{name}`"))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ArgumentError(_no_state(self, f"set `{name}`"))

    def __bool__(self) -> NoReturn:
        raise ArgumentError(_no_state(self, "take the truth value"))

    def __eq__(self, other: object) -> NoReturn:
        raise ArgumentError(_no_state(self, "compare the value"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self._jd_class.__name__}>"

    def __jdispatch_fingerprint__(self) -> Any:
        return self._jd_class.__qualname__, self._jd_token, self._jd_origin


def is_carried(value: Any) -> bool:
    return type(value) is Carried


def among(values: Any) -> list[Carried]:
    return list(filter(is_carried, jax.tree.leaves(values, is_leaf=is_carried)))


def parts(value: Carried) -> tuple[type, Any, Sequence[Any] | None]:
    """The class, the token and the origin."""
    return value._jd_class, value._jd_token, value._jd_origin


def register(cls: Any) -> None:
    """Lets instances of `cls` be arguments of `jit`, unless it is a pytree already."""
    if cls.__weakrefoffset__ and not issubclass(cls, (tuple, *CONTAINERS)):
        try:
            jax.tree_util.register_pytree_node(
                cls, lambda instance: ((tokens.token_of(instance),), cls), _unflatten
            )
        except ValueError:
            return
        CLASSES.add(cls)


def _flatten(value: Carried) -> tuple[tuple[Any, ...], type]:
    cls, token, origin = parts(value)
    return (token,) if origin is None else (token, tuple(origin)), cls


def _unflatten(cls: type, children: Sequence[Any]) -> Any:
    token, origin = children[0], children[1] if len(children) > 1 else None
    if (instance := tokens.owner_of(token)) is not None:
        return instance
    is_known = _is_at_hand(token) and all(map(_is_at_hand, origin or ())) and compat.is_eager()
    if is_known and (token.shape, token.dtype) == (tokens.TYPE.shape, tokens.TYPE.dtype):
        # It may be a token of zeros. If it is used, the kernel that gets it complains.
        with contextlib.suppress(tokens.FreedError):
            return tokens.find(np.asarray(token), origin, release=True)
    return Carried(cls, token, origin)


def _is_at_hand(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)


def _no_state(value: Carried, action: str) -> str:
    return (
        f"traced code can't {action} of a {value._jd_class.__name__} that is an argument of `jit` "
        "or a result of an operator; only a `jd.numpy_kernel` gets the instance. To use its state "
        "while tracing, close over the instance or name it in `static_argnums`"
    )


jax.tree_util.register_pytree_node(Carried, _flatten, _unflatten)
