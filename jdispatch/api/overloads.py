"""The overloads that share a name, and the choice among them."""

import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.api.operators import Operator, entry_of
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError, NotRegisteredError
from jdispatch.registry import contexts
from jdispatch.registry.entry import UNDEFINED
from jdispatch.schema import Schema, describe

_MAX_CHOICES = 4096
_MOST_LISTED = 12
_SCALARS = frozenset({int, float, bool, str, type(None)})


def not_registered(
    noun: str, name: str, known: Iterable[str], scope: str = ""
) -> NotRegisteredError:
    """The error for an unknown name. `scope` goes before it and before each of the `known` ones."""
    known = list(known)
    if near := difflib.get_close_matches(name, known):
        advice = f"did you mean {' or '.join(f'`{scope}{match}`' for match in near)}?"
    else:
        advice = "import the module or run the cell that defines it"
        if len(known) > _MOST_LISTED and scope.endswith("::"):
            advice += f". `print(jd.ops.{scope[:-2]})` lists those that there are"
        advice += f". There are: {', '.join(known)}" * (0 < len(known) <= _MOST_LISTED)
    return NotRegisteredError(f"there is no {noun} `{scope}{name}`; {advice}")


class Overloads(Shown):
    """All overloads of one name. A call picks the one that fits its arguments best.

    An attribute is an overload (`default` for the unnamed one), or else that of the unnamed or
    only overload, so `jd.ops.ns.name.register_kernel` works.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._members: dict[str, Operator[..., Any]] = {}
        self._choices: dict[tuple[Any, ...], Operator[..., Any]] = {}
        self._only: Operator[..., Any] | None = None
        self._defined: dict[str, Operator[..., Any]] = {}
        self._menu: list[tuple[Schema, bool]] = []
        self.__name__ = name.partition("::")[2]

    def _add(self, overload: str, operator: Operator[..., Any]) -> None:
        self._members[overload] = operator
        entry_of(operator).watchers.append(self._refresh)

    def _refresh(self) -> None:
        defined = {name: op for name, op in self._members.items() if entry_of(op).table}
        definitions = (entry_of(operator).current().definition for operator in defined.values())
        menu = [(definition.schema, definition.preferred) for definition in definitions]
        # A program that called one overload may now have to call another.
        outdated = self._defined.values() if menu != self._menu else ()
        for name in self._defined.keys() - defined.keys():
            del vars(self)[name or "default"]
        vars(self).update({name or "default": operator for name, operator in defined.items()})
        self._defined, self._menu, self._choices = defined, menu, {}
        self._only = next(iter(defined.values())) if len(defined) == 1 else None
        self.__doc__ = "\n\n".join(operator.__doc__ or "" for operator in defined.values())
        for operator in outdated:
            entry_of(operator).invalidate()

    @property
    def overloads(self) -> Mapping[str, Operator[..., Any]]:
        """By overload name; the unnamed one is under ""."""
        return dict(self._defined)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if operator := self._only:
            return operator(*args, **kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        key = (*kwargs, *map(_kind, given))
        choices = self._choices
        if not (operator := choices.get(key)):
            if len(choices) >= _MAX_CHOICES:
                choices.clear()
            operator = choices[key] = self._choose(args, kwargs)
        return operator(*args, **kwargs)

    @boundary
    def functional(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._choose(args, kwargs).functional(*args, **kwargs)

    @boundary
    def _choose(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operator[..., Any]:
        return self._only or choose(self._name, self._defined.values(), args, kwargs)

    def _sole(self) -> Operator[..., Any]:
        if operator := self._only or self._defined.get(""):
            return operator
        names = ", ".join(f"`{name}`" for name in self._defined) or "none"
        raise NotRegisteredError(f"{self._name} has no unnamed overload; pick one of: {names}")

    def __getattr__(self, name: str) -> Any:
        if name == "name":
            return self._only.name if self._only else self._name
        if not name.startswith("_") and hasattr(Operator, name):
            return getattr(self._sole(), name)
        if name == "__wrapped__" and self._only:
            return self._only.__wrapped__
        raise not_registered("overload", name, dir(self), f"{self._name}.")

    def __dir__(self) -> list[str]:
        public = [name for name in dir(Operator) if not name.startswith("_")]
        return [*(name or "default" for name in self._defined), *public, "name", "overloads"]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._only or self.__call__)

    def _sheet(self) -> Sheet:
        if self._only:
            return self._only._sheet()
        return listing(self._name, self._defined.values())

    def __repr__(self) -> str:
        return repr(self._only) if self._only else f"<{len(self._defined)} overloads {self._name}>"

    def __jdispatch_fingerprint__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return _of, (next(iter(self._defined.values())),)


OVERLOADS: dict[str, dict[str, Overloads]] = {}
"""By namespace, then by name."""


def listing(title: str, operators: Iterable[Operator[..., Any]]) -> Sheet:
    """A row for each operator. The widest column comes last, where a terminal can wrap it."""
    rows = [
        (
            op.__name__,
            "composite" if table.definition.composite else ", ".join(table.kernels) or "none",
            table.schema,
        )
        for op in operators
        if (table := entry_of(op).table)
    ]
    return Sheet(title, ("operator", "kernels", "schema"), rows)


def _of(operator: Operator[..., Any]) -> Overloads:
    namespace, _, name = operator.schema.name.partition("::")
    return OVERLOADS[namespace][name]


def as_operator(op: Any) -> Operator[..., Any]:
    """The overload that `op` stands for."""
    if isinstance(op, Overloads):
        return op._sole()
    if not isinstance(op, Operator):
        raise ArgumentError(
            f"expected an operator, such as `jd.ops.ns.name`, but got {describe(op)}. Pass what "
            "`@jd.op` returned, not a function that calls it"
        )
    return op


def choose(
    name: str,
    operators: Iterable[Operator[..., Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Operator[..., Any]:
    """The overload that converts the arguments least."""
    with contexts.lock:  # Another thread may be closing the library of one.
        invokers = {
            operator: operator._ready() for operator in operators if entry_of(operator).table
        }
    fits: dict[int, list[Operator[..., Any]]] = {}
    reasons = []
    for operator, invoker in sorted(invokers.items(), key=lambda pair: pair[0].name):
        try:
            fits.setdefault(invoker.binder.distance(args, kwargs), []).append(operator)
        except ArgumentError as error:
            reason = str(error).partition("\n")[0].partition(": ")[2]
            reasons.append(f"\n  {invoker.schema}\n    {reason}")
    if not fits and not reasons:
        raise NotRegisteredError(f"{name} {UNDEFINED}")
    best = fits[min(fits)] if fits else []
    preferred = [op for op in best if invokers[op].definition.preferred] or best
    if len(preferred) == 1:
        return preferred[0]
    given = ", ".join([*map(describe, args), *(f"{k}={describe(v)}" for k, v in kwargs.items())])
    if not preferred:
        raise ArgumentError(f"{name}: no overload takes ({given}):{''.join(reasons)}")
    schemas = "".join(f"\n  {invokers[operator].schema}" for operator in preferred)
    raise ArgumentError(
        f"{name}: ({given}) is ambiguous. Call one of these by its overload name, or define one "
        f"with `preferred=True`:{schemas}"
    )


def _kind(value: Any) -> Any:
    """All about an argument that the choice of an overload depends on."""
    cls = type(value)
    if cls in _SCALARS:
        return cls
    if (aval := getattr(value, "aval", None)) is not None:
        return cls, aval
    if isinstance(value, list | tuple):
        return cls, *map(_kind, value)
    if isinstance(value, dict):
        return cls, *map(_kind, value), *map(_kind, value.values())
    if isinstance(value, np.ndarray | jax.ShapeDtypeStruct):
        return cls, value.shape, value.dtype
    return cls
