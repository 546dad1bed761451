"""Registered classes: `jd.classes`, their constructors, and their methods as operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jdispatch import definitions
from jdispatch.errors import RegistrationError
from jdispatch.operators import Operator
from jdispatch.overloads import choose, not_registered
from jdispatch.primitive.handles import watch_writes
from jdispatch.registry import contexts, providers
from jdispatch.registry.classes import registered
from jdispatch.schema import Schema, describe, schema_from_function

_MARK = "__jdispatch_class__"
_Undo = Callable[[object], None]


class RegisteredClass:
    """`jd.classes.ns.Name`. A call picks the constructor that fits, as for overloads.

    `isinstance` accepts it, and its attributes are those of the class.
    """

    def __init__(self, name: str) -> None:
        self.__jdispatch_class__ = name
        self._layers: list[tuple[object, type, list[Operator[..., Any]]]] = []

    def _top(self) -> tuple[object, type, list[Operator[..., Any]]]:
        if not self._layers:
            raise not_registered("class", self.__jdispatch_class__, registered)
        return self._layers[-1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        constructors = self._top()[2]
        if len(constructors) > 1:
            constructors = [choose(self.__jdispatch_class__, constructors, args, kwargs)]
        return constructors[0](*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        # By name, so that an instance stays valid when its notebook cell runs again.
        marks = (vars(base).get(_MARK) for base in instance.__class__.__mro__)
        return self.__jdispatch_class__ in marks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._top()[1], name)

    def __dir__(self) -> list[str]:
        return dir(self._top()[1])

    def __repr__(self) -> str:
        return f"<registered class {self.__jdispatch_class__}>"


_known: dict[str, RegisteredClass] = {}


class Classes:
    """`jd.classes`, or one namespace of it."""

    def __init__(self, namespace: str | None = None) -> None:
        self.__namespace = namespace

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        providers.load(self.__namespace or name)
        if name not in dir(self):
            raise not_registered(
                "class" if self.__namespace else "namespace of classes", name, dir(self)
            )
        return registered[f"{self.__namespace}.{name}"] if self.__namespace else Classes(name)

    def __dir__(self) -> list[str]:
        pairs = [name.split(".") for name in list(registered)]
        if self.__namespace is None:
            return sorted({namespace for namespace, _ in pairs})
        return sorted(name for namespace, name in pairs if namespace == self.__namespace)

    def __repr__(self) -> str:
        return f"<classes {', '.join(dir(self))}>"


classes = Classes()


def register_class(namespace: str, cls: type, owner: object) -> dict[Any, _Undo]:
    """Defines the composite "ns::Name.member" for each constructor and public method of `cls`.

    Returns what undoes it.
    """
    if not isinstance(cls, type):
        raise RegistrationError(f"`class_` takes a class, not {describe(cls)}")
    name = f"{namespace}.{cls.__name__}"
    providers.load(namespace)
    with contexts.lock:
        if vars(cls).get(_MARK, name) != name:
            raise RegistrationError(f"{cls.__name__} is already registered as {vars(cls)[_MARK]}")
        members = _members(cls)
        saved = {key: vars(cls).get(key) for key in (_MARK, "__setattr__", "__delattr__", *members)}
        try:
            setattr(cls, _MARK, name)
        except TypeError:
            text = f"{cls.__name__} is an extension type that can't be changed; register a subclass"
            raise RegistrationError(text) from None
        handle = _known.setdefault(name, RegisteredClass(name))

        def unregister(_: object) -> None:
            handle._layers = [layer for layer in handle._layers if layer[0] is not owner]
            if not handle._layers:
                registered.pop(name, None)
            for key, value in saved.items():
                if value is not None:
                    setattr(cls, key, value)
                elif key in vars(cls):
                    delattr(cls, key)

        undo: dict[Any, _Undo] = {}
        try:
            prefix = f"{namespace}::{cls.__name__}"
            plans = {key: _plan(cls, f"{prefix}.{key}", m) for key, m in members.items()}
            constructors = []
            for key, (schema, body) in plans.items():
                operator = definitions.register(schema, body, owner, composite=True)
                undo[operator] = operator._entry.withdraw
                returned = [str(result.type) for result in schema.returns]
                if key == "__init__" or (
                    isinstance(members[key], classmethod) and returned == [name]
                ):
                    constructors.append(operator)
                if key != "__init__" and _function(members[key]).__annotations__:
                    setattr(cls, key, _checked(members[key], operator))
        except BaseException:
            for action in undo.values():
                action(owner)
            saved_layers = handle._layers
            unregister(owner)
            if saved_layers:
                handle._layers, registered[name] = saved_layers, handle
            raise
        watch_writes(cls)
        handle._layers = [layer for layer in handle._layers if layer[0] is not owner]
        handle._layers.append((owner, cls, constructors))
        registered[name] = handle
        return {**undo, handle: unregister}


def _function(member: Any) -> Any:
    """The plain function of a method, static method or class method, as its author wrote it."""
    function = getattr(member, "__func__", member)
    return getattr(function, "unchecked", function)


def _members(cls: type) -> dict[str, Any]:
    """`__init__` and the public methods that a schema can describe."""
    members = {"__init__": inspect.getattr_static(cls, "__init__")}
    for key, member in inspect.getmembers_static(cls):
        if not key.startswith("_") and inspect.isfunction(function := _function(member)):
            if not function.__code__.co_flags & inspect.CO_VARKEYWORDS:
                members[key] = member
    return members


def _plan(cls: type, name: str, member: Any) -> tuple[Schema, Callable[..., Any]]:
    """The schema and the body of a member's operator. What has no annotation is `Any`."""
    function, is_init = _function(member), name.endswith(".__init__")
    body: Any = function
    if is_init:
        body = cls
    elif isinstance(member, classmethod):
        body = functools.partial(function, cls)
    if is_init and not inspect.isfunction(function):
        return definitions.schema_of(f"{name}(...) -> {getattr(cls, _MARK)}", None), body
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if is_init or isinstance(member, classmethod):
        parameters = parameters[1:]
    elif not isinstance(member, staticmethod):
        parameters[0] = parameters[0].replace(annotation=cls)
    signature = signature.replace(
        parameters=parameters, return_annotation=cls if is_init else signature.return_annotation
    )
    return schema_from_function(name, function, signature=signature, owner=cls), body


def _checked(member: Any, operator: Operator[..., Any]) -> Any:
    """A member that calls through its operator, and so checks its arguments."""

    @functools.wraps(_function(member))
    def through_operator(*args: Any, **kwargs: Any) -> Any:
        return operator(*args[isinstance(member, classmethod) :], **kwargs)

    through_operator.unchecked = _function(member)  # type: ignore[attr-defined]
    wrapper = type(member) if isinstance(member, staticmethod | classmethod) else None
    return wrapper(through_operator) if wrapper else through_operator
