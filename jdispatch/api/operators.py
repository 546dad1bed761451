"""The operator: what users call, and register kernels and rules on."""

import dataclasses
import functools
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from jdispatch.api.invocation import Invoker
from jdispatch.api.patterns import add_pattern
from jdispatch.base.display import Sheet, Shown
from jdispatch.base.tracebacks import boundary, shorten
from jdispatch.errors import (
    KernelNotFoundError,
    NotRegisteredError,
    RegistrationError,
)
from jdispatch.foreign.failures import is_kernel_failure, restored
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.primitive.factory import make_primitive
from jdispatch.registry import contexts
from jdispatch.registry.entry import Entry
from jdispatch.registry.foreign_kernel import python_function
from jdispatch.registry.kernel import CATCH_ALL, Kernel, as_platform
from jdispatch.registry.origin import Origin
from jdispatch.registry.table import Rule
from jdispatch.registry.traits import SideEffect
from jdispatch.schema import Role, Schema, describe, message

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")


@dataclasses.dataclass(frozen=True)
class OperatorInfo:
    """What a pass can ask about an operator."""

    id: int
    name: str
    dialect: str
    attribute_names: tuple[str, ...]
    _entry: Entry = dataclasses.field(repr=False)

    def has_trait(self, trait: Any) -> bool:
        """Takes a trait's class, or an instance to be matched exactly."""
        traits = self._entry.current().definition.traits
        if isinstance(trait, type):
            return any(isinstance(own, trait) for own in traits)
        return trait in traits

    def has_interface(self, interface: type) -> bool:
        return interface in self._entry.current().interfaces

    def get_interface(self, interface: type) -> Any:
        """The operator's implementation of `interface`, or `None`."""
        return self._entry.read().interfaces.get(interface)


class Operator(Shown, Generic[P, R]):
    """One overload of an operator. The object stays the same when that is redefined."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._primitive: OperatorPrimitive | None = None
        self._invoker: Invoker | None = None
        self.name = entry.name
        self.__name__ = self.__qualname__ = entry.name.partition("::")[2]
        entry.watchers.append(self._refresh)

    def _refresh(self) -> None:
        table, invoker = self._entry.table, self._invoker
        if table and invoker and invoker.definition is table.definition:
            invoker.follow(table)
        else:
            self._invoker = None
        if table:
            function = python_function(table.definition.body)
            text = function and function.__doc__
            self.__doc__ = "\n\n".join(
                filter(None, [str(table.schema), inspect.cleandoc(text or "")])
            )
            self.__module__ = table.definition.origin.module

    def _ready(self) -> Invoker:
        with contexts.lock:
            self._invoker = self._invoker or Invoker(self._entry, lambda: self.primitive)
            return self._invoker

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:

        def __call__(self, /, *args, **kwargs):
            try:
                invoker = self._invoker or self._ready()
                try:
                    if invoker.is_direct or (not kwargs and len(args) <= invoker.direct_count):
                        return invoker.direct(*args, **kwargs)
                    if route := invoker.routes.get((len(args), *kwargs)):
                        given = (*args, *kwargs.values())
                        if program := route.programs.get(repr(route.attributes(given))):
                            return program(*route.operands(given))
                except (TypeError, ValueError) as error:
                    # The general way sees the arguments untraced, and takes them or says why not.
                    if is_kernel_failure(error):
                        raise
                return invoker.call(args, kwargs)
            except Exception as error:
                __tracebackhide__ = True
                if not is_kernel_failure(error):
                    shorten(error)
                    raise
                failure = restored(error)
            shorten(failure)
            raise failure

    @boundary
    def functional(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls with arrays in place of Refs. Returns the results, then the new written values."""
        try:
            return self._ready().functional(args, kwargs)
        except Exception as error:
            if not is_kernel_failure(error):
                raise
            failure = restored(error)
        raise failure

    @property
    def schema(self) -> Schema:
        return self._entry.current().schema

    @property
    def primitive(self) -> Any:
        """The JAX primitive; `None` for a composite."""
        if self._entry.current().definition.composite:
            return None
        with contexts.lock:
            self._primitive = self._primitive or make_primitive(self._entry)
            return self._primitive

    @property
    def info(self) -> OperatorInfo:
        schema = self.schema
        attributes = tuple(a.name for a in schema.arguments if a.role is Role.ATTRIBUTE)
        return OperatorInfo(self._entry.id, self.name, schema.namespace, attributes, self._entry)

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of the kernels, oldest first."""
        return tuple(self._entry.current().kernels)

    @property
    def __signature__(self) -> inspect.Signature:
        return self.schema.signature

    @property
    def __wrapped__(self) -> Any:
        """The body, for `inspect.getsource` and `op??`."""
        if function := python_function(self._entry.current().definition.body):
            return function
        raise AttributeError("__wrapped__")

    @boundary
    def register_kernel(
        self,
        platform: str | None = None,
        *,
        name: str | None = None,
        when: Callable[..., Any] | None = None,
        priority: float = 0,
        opt_in: bool = False,
    ) -> Callable[[F], F]:
        """A decorator that adds a kernel, or replaces the one of the same name.

        Args:
            platform: "cpu", "gpu", "cuda", "rocm" or "tpu"; `None` for any.
            name: Defaults to the platform, or to "default", the catch-all.
            when: Sees the arguments' shapes, dtypes and attributes, and says whether to run.
            priority: The higher wins among kernels of one platform.
            opt_in: Run only when pinned by `use_kernel` or picked by `autotune`.
        """
        self._entry.current()
        if callable(platform):
            text = "`register_kernel` needs its parentheses: write `@op.register_kernel()`"
            raise RegistrationError(message(self.schema, text))
        options: dict[str, Any] = {"when": when, "priority": priority, "opt_in": opt_in}
        canonical = as_platform(platform)
        return functools.partial(self._add_kernel, None, canonical, name=name, **options)

    @boundary
    def _add_kernel(
        self, owner: object, platform: str | None, fn: Any, name: str | None = None, **options: Any
    ) -> Any:
        _check_options(self.name, name, options.get("when"), options.get("priority", 0))
        kernel = Kernel(name or platform or CATCH_ALL, fn, Origin.of_caller(), platform, **options)
        self._entry.register(kernel.name, kernel, kernel.origin, owner)
        return fn

    @boundary
    def remove_kernel(self, name: str) -> None:
        self._require_kernel(name)
        self._entry.register(name, None, Origin.of_caller())

    def _require_kernel(self, name: str) -> None:
        if name not in self.kernels:
            known = ", ".join(f"`{kernel}`" for kernel in self.kernels) or "none"
            text = f"it has no kernel named `{name}`; its kernels: {known}"
            if self._entry.current().definition.composite:
                text += ". It is a composite: `jd.explain` shows the operators that it calls"
            raise KernelNotFoundError(message(self.schema, text))

    @boundary
    def register_shape_rule(self, fn: F) -> F:
        """`fn(*args)` takes and returns `jax.ShapeDtypeStruct`s in place of arrays."""
        return self._register(Rule.SHAPE, fn)

    @boundary
    def register_vjp(self, fn: F) -> F:
        """`fn(cotangent, output, *args)` returns an entry for each tensor, scalar or pytree.

        If it declares the keyword `needs_grad`, that has a bool for each entry.
        """
        return self._register(Rule.VJP, fn)

    @boundary
    def register_jvp(self, fn: F) -> F:
        """`fn(tangents, output, *args)` returns the output's tangent.

        If it declares the keyword `needs_grad`, that has a bool for each entry of `tangents`.
        """
        return self._register(Rule.JVP, fn)

    @boundary
    def register_finite_differences(self, step: float | None = None) -> None:
        """Gives both modes by central differences, wherever no rule gives the derivative.

        Args:
            step: How far each element is moved. The default suits its dtype and its size.
        """
        is_number = isinstance(step, numbers.Real) and not isinstance(step, bool)
        if not (step is None or (is_number and 0 < step < math.inf)):
            text = f"the `step` of finite differences is a positive number, not {describe(step)}"
            raise RegistrationError(message(self.schema, text))
        if self.info.has_trait(SideEffect):
            text = "finite differences call it again, which would repeat its side effects"
            raise RegistrationError(message(self.schema, text))
        self._register(Rule.DIFFERENCES, float(step or 0))

    @boundary
    def register_vmap(self, fn: F) -> F:
        """`fn(axis_size, in_batched, *args)` returns `(out, out_batched)`. Mapped axes lead."""
        return self._register(Rule.VMAP, fn)

    @boundary
    def register_sampler(self, fn: F) -> F:
        """`fn(rng, *args)` turns `jax.ShapeDtypeStruct`s into valid arguments for `autotune`."""
        return self._register(Rule.SAMPLER, fn)

    @boundary
    def register_pattern(
        self,
        fn: Any = None,
        *,
        example: Sequence[Any] | None = None,
        options: Callable[..., Iterable[Mapping[str, Any]]] | None = None,
        replacement: Callable[..., Any] | None = None,
    ) -> Any:
        """Has an accelerated program call the operator where it computes the same as `fn`.

        `fn` is plain JAX code. Its parameters are named as the operator's arguments, and the
        `float` ones are read off the program. Without `fn`, returns a decorator.

        Args:
            example: An array or a `jax.ShapeDtypeStruct` for each of `fn`'s leading parameters,
                with no axis of size 1. By default they follow the schema.
            options: Takes those arrays' types, and lists dicts of the other parameters to try.
                It may declare the keyword `result`: the type to be matched, or `None` at first.
            replacement: Called in place of the operator with `fn`'s parameters, which may then be
                any. It may return `NotImplemented`, and declare the keyword `match`.
        """
        add = functools.partial(add_pattern, self, self._entry, example, options, replacement)
        return boundary(add) if fn is None else add(fn)

    @boundary
    def register_interface(self, interface: type, implementation: Any = None) -> Any:
        """Attaches an implementation of `interface`. Without one, returns a decorator."""
        if not isinstance(interface, type):
            text = f"an interface is a class, not {interface!r}"
            raise RegistrationError(message(self.schema, text))
        if implementation is None:
            return boundary(functools.partial(self._register, interface))
        return self._register(interface, implementation)

    def _register(self, slot: Rule | type, value: F) -> F:
        if value is None:
            raise RegistrationError(message(self.schema, f"the {slot} can't be None"))
        self._entry.current()
        self._entry.register(slot, value, Origin.of_caller())
        return value

    def _sheet(self) -> Sheet:
        table = self._entry.current()
        rows = [
            (k.name, k.platform or "any", k.kind, _conditions(k), k.origin.brief)
            for k in sorted(table.kernels.values(), key=lambda k: k.platform or "~")
        ]
        facts = {
            "rules": map(str, table.rules),
            "traits": map(str, table.definition.traits),
            "interfaces": (interface.__name__ for interface in table.interfaces),
        }
        notes = [f"{label}: {text}" for label, items in facts.items() if (text := ", ".join(items))]
        if not rows:
            state = "composite" if table.definition.composite else "no kernel yet"
            notes.insert(0, f"{state}, defined at {table.definition.origin.brief}")
        notes += (self.__doc__ or "").split("\n\n", 1)[1:]
        header = ("kernel", "platform", "kind", "runs", "defined at")
        return Sheet(str(table.schema), header, rows, notes)

    def __repr__(self) -> str:
        return f"<operator {self._entry.table.schema if self._entry.table else self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.name, self.__module__)

    def __jdispatch_fingerprint__(self) -> str:
        return self.name


def _unpickle(name: str, module: str) -> Operator[..., Any]:
    if name not in OPERATORS:
        importlib.import_module(module)
    if name not in OPERATORS:
        raise NotRegisteredError(f"{name} was pickled, but importing {module} does not define it")
    return OPERATORS[name]


OPERATORS: dict[str, Operator[..., Any]] = {}
"""Every overload that was ever named, by its full name."""


def entry_of(operator: Operator[..., Any]) -> Entry:
    """The registry's record of `operator`. This is how the rest of the package reaches it."""
    return operator._entry


def entries() -> list[Entry]:
    """The record of every overload that was ever named."""
    return [operator._entry for operator in list(OPERATORS.values())]


def _check_options(operator: str, name: Any, when: Any, priority: Any) -> None:
    if when is not None and not name:
        text = 'a kernel with a `when` needs a `name`, such as `name="large"`'
        raise RegistrationError(f"{operator}: {text}")
    if not isinstance(name, str | None) or not isinstance(priority, int | float):
        raise RegistrationError(
            f"{operator}: a kernel's `name` is a str and its `priority` a number"
        )


def _conditions(kernel: Kernel) -> str:
    parts = [
        "if pinned or tuned" if kernel.opt_in else "",
        "if its `when` agrees" if kernel.when else "",
        f"at priority {kernel.priority}" if kernel.priority else "",
    ]
    return ", ".join(filter(None, parts)) or ("last" if kernel.name == CATCH_ALL else "always")
