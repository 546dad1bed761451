"""Look-up: `jd.ops`, calls by name, and queries of the registry."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jdispatch.api.operators import OPERATORS, Operator
from jdispatch.api.overloads import OVERLOADS, Overloads, as_operator, listing, not_registered
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError, NotRegisteredError
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.registry import contexts, providers
from jdispatch.registry.entry import Entry
from jdispatch.schema import describe


def named(full_name: str) -> Operator[..., Any]:
    """The operator object for "ns::name.overload", whether or not it is defined yet."""
    name, _, overload = full_name.partition(".")
    namespace, _, short = name.partition("::")
    providers.load(namespace)  # Or its registrations would later override the caller's.
    with contexts.lock:
        if full_name not in OPERATORS:
            OPERATORS[full_name] = Operator(Entry(full_name))
            group = OVERLOADS.setdefault(namespace, {}).setdefault(short, Overloads(name))
            group._add(overload, OPERATORS[full_name])
        return OPERATORS[full_name]


def with_namespace(name: str) -> str:
    """What was likely meant by a name that has no `::`."""
    return name.replace(".", "::", 1) if "." in name else f"mylib::{name}"


def _groups(namespace: str) -> dict[str, Overloads]:
    providers.load(namespace)
    return {name: g for name, g in list(OVERLOADS.get(namespace, {}).items()) if g._defined}


def _namespaces() -> list[str]:
    used = (
        n for n, groups in list(OVERLOADS.items()) if any(g._defined for g in [*groups.values()])
    )
    return sorted({*used, *providers.installed()})


class Namespace(Shown):
    """The operators of one namespace, as attributes."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Overloads:
        if name.startswith(("_ipython_", "_repr_", "_Namespace__")):
            raise AttributeError(name)
        namespace = self.__name
        is_complete = providers.load(namespace)
        group = OVERLOADS.get(namespace, {}).get(name)
        if group is None or not group._defined:
            raise not_registered("operator", name, _groups(namespace), f"{namespace}::")
        if is_complete:
            vars(self)[name] = group
        return group

    def __dir__(self) -> list[str]:
        return sorted(_groups(self.__name))

    def __iter__(self) -> Iterator[Operator[..., Any]]:
        return iter(list_operators(self.__name))

    def __contains__(self, name: str) -> bool:
        return f"{self.__name}::{name}" in ops

    def _sheet(self) -> Sheet:
        return listing(f"namespace {self.__name}", self)

    def __repr__(self) -> str:
        return f"<namespace {self.__name}>"

    def __jdispatch_fingerprint__(self) -> str:
        return self.__name

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self.__name,)


@functools.cache
def _namespace(name: str) -> Namespace:
    return Namespace(name)


def forget_undefined(namespace: str) -> None:
    """Drops the look-ups that are cached as attributes, after operators were removed."""
    vars(ops).pop(namespace, None)
    for name in OVERLOADS.get(namespace, ()):
        vars(_namespace(namespace)).pop(name, None)


class Namespaces(Shown):
    """`jd.ops`: each namespace as an attribute. `"ns::name" in jd.ops` asks what exists."""

    def __getattr__(self, name: str) -> Namespace:
        if name.startswith(("__", "_ipython_", "_repr_")):
            raise AttributeError(name)
        if name not in OVERLOADS and name not in providers.installed():
            providers.rescan()
        if not _groups(name) and name not in providers.installed():
            if homes := [home for home, groups in list(OVERLOADS.items()) if name in groups]:
                raise NotRegisteredError(
                    f"there is no namespace `{name}`; the operator is `jd.ops.{homes[0]}.{name}`"
                )
            raise not_registered("namespace", name, _namespaces())
        return vars(self).setdefault(name, _namespace(name))

    def __getitem__(self, name: str) -> Any:
        """The overloads of "ns::name", or the operator "ns::name.overload"."""
        qualified, _, overload = name.strip().partition(".")
        namespace, separator, short = qualified.partition("::")
        if not separator:
            raise NotRegisteredError(f'`{name}` has no namespace; write "{with_namespace(name)}"')
        group = getattr(getattr(self, namespace), short)
        if not overload:
            return group
        defined = {key or "default": operator for key, operator in group._defined.items()}
        if overload not in defined:
            raise not_registered("overload", overload, defined, f"{qualified}.")
        return defined[overload]

    def __contains__(self, name: str) -> bool:
        try:
            return bool(self[name] if "::" in name else self.__getattr__(name))
        except NotRegisteredError:
            return False

    def __dir__(self) -> list[str]:
        return _namespaces()

    def __iter__(self) -> Iterator[str]:
        return iter(_namespaces())

    def _sheet(self) -> Sheet:
        rows = [(name, len(list_operators(name))) for name in _namespaces()]
        return Sheet("jd.ops", ("namespace", "operators"), rows)

    def __repr__(self) -> str:
        return f"<namespaces {', '.join(_namespaces())}>"

    def __jdispatch_fingerprint__(self) -> str:
        return "ops"

    def __reduce__(self) -> str:
        return "ops"


ops = Namespaces()


def check_packed(taker: str, args: Any, kwargs: Any) -> None:
    """Raises unless a call's arguments come as a tuple and a dict."""
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"{taker} takes `args` as a tuple: write `(x,)`, not {describe(args)}")
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"{taker} takes `kwargs` as a dict, not {describe(kwargs)}")


def resolve(op: Any) -> Operator[..., Any]:
    """The overload that an operator, a set of overloads or a name stands for."""
    return as_operator(ops[op] if isinstance(op, str) else op)


@boundary
def call(name: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    """Calls "ns::name.overload". Without an overload name, the arguments pick one."""
    check_packed("call", args, kwargs)
    return ops[name](*args, **(kwargs or {}))


def list_operators(
    namespace: str | None = None, *, trait: Any = None, interface: type | None = None
) -> list[Operator[..., Any]]:
    """The defined operators, sorted by name: all of them, or those that match what is given."""
    names = _namespaces() if namespace is None else [namespace]
    groups = [group for name in names for group in _groups(name).values()]
    with contexts.lock:
        found = [
            operator
            for group in groups
            for operator in group._defined.values()
            if trait is None or operator.info.has_trait(trait)
            if interface is None or operator.info.has_interface(interface)
        ]
    return sorted(found, key=lambda operator: operator.name)


def operator_of(primitive: Any) -> Operator[..., Any] | None:
    """The operator behind the primitive of a jaxpr's equation, or `None` for one of JAX's own."""
    return OPERATORS[primitive.name] if isinstance(primitive, OperatorPrimitive) else None
