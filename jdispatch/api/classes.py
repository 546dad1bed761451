"""Registered classes: `jd.classes`, their constructors, and their methods as operators."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jdispatch.api import definitions
from jdispatch.api.operators import Operator, entry_of
from jdispatch.api.overloads import choose, not_registered
from jdispatch.errors import RegistrationError
from jdispatch.registry import carried, contexts, providers
from jdispatch.registry.classes import registered
from jdispatch.registry.objects import report_writes
from jdispatch.schema import Schema, describe, schema_from_function

_MARK = "__jdispatch_class__"
_INIT = "_init"
"""The overload name of `__init__`. No public method can have it."""
_NOT_MEMBERS = ("_", "tree_flatten", "tree_unflatten")
"""Private names, and the pytree protocol, which every call of an operator itself relies on."""


@dataclasses.dataclass
class _Registration:
    """One library's registration of one class, and what it takes to undo it."""

    cls: type
    owner: object
    saved: dict[str, Any]
    """The class's own attributes from before, `None` for each that it lacked."""
    operators: list[Operator[..., Any]] = dataclasses.field(default_factory=list)
    constructors: list[Operator[..., Any]] = dataclasses.field(default_factory=list)

    def undo(self) -> None:
        for operator in self.operators:
            entry_of(operator).withdraw(self.owner)
        for key, value in self.saved.items():
            if value is not None:
                setattr(self.cls, key, value)
            elif key in vars(self.cls):
                delattr(self.cls, key)


class RegisteredClass:
    """`jd.classes.ns.Name`. A call picks the constructor that fits, as for overloads.

    `isinstance` accepts it, and its attributes are those of the class.
    """

    def __init__(self, name: str) -> None:
        self.__jdispatch_class__ = name
        self._registrations: list[_Registration] = []

    def _newest(self) -> _Registration:
        if not self._registrations:
            raise not_registered("class", self.__jdispatch_class__, registered)
        return self._registrations[-1]

    def withdraw(self, owner: object) -> None:
        for registration in reversed(self._registrations.copy()):
            if registration.owner is owner:
                registration.undo()
        self._registrations = [r for r in self._registrations if r.owner is not owner]
        if not self._registrations:
            registered.pop(self.__jdispatch_class__, None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        constructors = self._newest().constructors
        if len(constructors) > 1:
            constructors = [choose(self.__jdispatch_class__, constructors, args, kwargs)]
        return constructors[0](*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        # By name, so that an instance stays valid when its notebook cell runs again.
        marks = (vars(base).get(_MARK) for base in instance.__class__.__mro__)
        return self.__jdispatch_class__ in marks

    @property
    def __wrapped__(self) -> type:
        return self._newest().cls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._newest().cls, name)

    def __dir__(self) -> list[str]:
        return dir(self._newest().cls)

    def __repr__(self) -> str:
        return f"<registered class {self.__jdispatch_class__}>"

    def __jdispatch_fingerprint__(self) -> str:
        return self.__jdispatch_class__


class Classes:
    """`jd.classes`, or one namespace of it."""

    def __init__(self, namespace: str | None = None) -> None:
        self.__namespace = namespace

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        providers.load(self.__namespace or name)
        if name not in dir(self):
            noun = "class" if self.__namespace else "namespace with classes"
            raise not_registered(noun, name, dir(self))
        return registered[f"{self.__namespace}.{name}"] if self.__namespace else Classes(name)

    def __dir__(self) -> list[str]:
        pairs = [name.split(".") for name in list(registered)]
        if self.__namespace is None:
            return sorted({namespace for namespace, _ in pairs})
        return sorted(name for namespace, name in pairs if namespace == self.__namespace)

    def __repr__(self) -> str:
        return f"<classes {', '.join(dir(self))}>"


classes = Classes()
_by_name = functools.cache(RegisteredClass)


def register_class(namespace: str, cls: type, owner: object) -> RegisteredClass:
    """Defines the composite "ns::Name.member" for each constructor and public method of `cls`."""
    if not isinstance(cls, type):
        raise RegistrationError(f"`class_` takes a class, not {describe(cls)}")
    name = f"{namespace}.{cls.__name__}"
    providers.load(namespace)
    with contexts.lock:
        if vars(cls).get(_MARK, name) != name:
            raise RegistrationError(f"{cls.__name__} is already registered as {vars(cls)[_MARK]}")
        members = _members(cls)
        changed = (_MARK, "__setattr__", "__delattr__", *members.keys() - {_INIT})
        registration = _Registration(cls, owner, {key: vars(cls).get(key) for key in changed})
        try:
            setattr(cls, _MARK, name)
        except TypeError:
            text = f"{cls.__name__} is an extension type that can't be changed; register a subclass"
            raise RegistrationError(text) from None
        try:
            _define_members(registration, f"{namespace}::{cls.__name__}", members)
        except BaseException:
            registration.undo()
            raise
        report_writes(cls)
        carried.register(cls)
        handle = registered[name] = _by_name(name)
        handle._registrations.append(registration)
        return handle


def _define_members(registration: _Registration, prefix: str, members: dict[str, Any]) -> None:
    cls = registration.cls
    plans = {key: _plan(cls, f"{prefix}.{key}", member) for key, member in members.items()}
    for key, (schema, body) in plans.items():
        member = members[key]
        operator = definitions.register(schema, body, registration.owner, composite=True)
        registration.operators.append(operator)
        makes_one = [str(result.type) for result in schema.returns] == [getattr(cls, _MARK)]
        if key == _INIT or (isinstance(member, classmethod) and makes_one):
            registration.constructors.append(operator)
        if key != _INIT and _function(member).__annotations__:
            setattr(cls, key, _checked(member, operator))


def _function(member: Any) -> Any:
    """The plain function of a method, static method or class method, as its author wrote it."""
    function = getattr(member, "__func__", member)
    return getattr(function, "unchecked", function)


def _members(cls: type) -> dict[str, Any]:
    """`__init__`, and the public methods that a schema can describe."""
    methods = {
        key: member
        for key, member in inspect.getmembers_static(cls)
        if not key.startswith(_NOT_MEMBERS) and key != "default"
        if inspect.isfunction(_function(member))
        if not _function(member).__code__.co_flags & inspect.CO_VARKEYWORDS
    }
    return {_INIT: inspect.getattr_static(cls, "__init__"), **methods}


def _plan(cls: type, name: str, member: Any) -> tuple[Schema, Callable[..., Any]]:
    """The schema and the body of a member's operator. What has no annotation is `Any`."""
    function, is_init = _function(member), name.endswith(f".{_INIT}")
    if is_init and not inspect.isfunction(function):
        # A named tuple, for one, takes its arguments in `__new__`.
        function = cls.__new__
        if not inspect.isfunction(function):
            return definitions.schema_of(f"{name}(...) -> {getattr(cls, _MARK)}", None), cls
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    body = function
    if is_init or isinstance(member, classmethod):
        parameters, body = parameters[1:], cls if is_init else functools.partial(function, cls)
    elif not isinstance(member, staticmethod):
        parameters[0] = parameters[0].replace(annotation=cls)
    returned = cls if is_init else signature.return_annotation
    signature = signature.replace(parameters=parameters, return_annotation=returned)
    return schema_from_function(name, function, signature=signature, owner=cls), body


def _checked(member: Any, operator: Operator[..., Any]) -> Any:
    """A member that calls through its operator, and so checks its arguments."""
    skipped = int(isinstance(member, classmethod))

    @functools.wraps(_function(member))
    def through_operator(*args: Any, **kwargs: Any) -> Any:
        return operator(*args[skipped:], **kwargs)

    through_operator.unchecked = _function(member)  # type: ignore[attr-defined]
    wrapper = type(member) if isinstance(member, staticmethod | classmethod) else None
    return wrapper(through_operator) if wrapper else through_operator
