"""The way from a call's Python arguments to its primitive, or to a composite's body."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.base import compat
from jdispatch.errors import ArgumentError
from jdispatch.foreign.failures import is_kernel_failure
from jdispatch.primitive import handles
from jdispatch.primitive.abstract import infer, verified_shapes
from jdispatch.primitive.autodiff.omissions import OmittedResultError
from jdispatch.primitive.call import OperatorPrimitive, run_user_code
from jdispatch.primitive.template import Template
from jdispatch.primitive.tracing import pack, unpack
from jdispatch.registry import carried, contexts, tokens
from jdispatch.registry.carried import Carried
from jdispatch.registry.classes import resolve_class
from jdispatch.registry.entry import Entry
from jdispatch.registry.interfaces import Autocast
from jdispatch.registry.objects import traced_on
from jdispatch.registry.table import Definition, Table
from jdispatch.schema import (
    PLAIN,
    Binder,
    NamedType,
    Role,
    Schema,
    admit,
    describe,
    message,
    split_arguments,
)

_MAX_PROGRAMS = 512
_PLAIN = (*PLAIN, type)


class Route:
    """For one spelling of a call: a jitted function of the operands for each set of attributes."""

    __slots__ = ("attributes", "operands", "programs")

    def __init__(self, is_operand: Sequence[bool]) -> None:
        self.operands = _getter([index for index, flag in enumerate(is_operand) if flag])
        self.attributes = _getter([index for index, flag in enumerate(is_operand) if not flag])
        self.programs: dict[str, Callable[..., Any]] = {}


class Invoker:
    """Calls one definition of an operator.

    An eager call goes through `jax.jit`, whose cache then stands in for binding and checking.
    """

    def __init__(self, entry: Entry, primitive: Callable[[], OperatorPrimitive]) -> None:
        self._entry, self._primitive = entry, primitive
        self.definition = entry.current().definition
        self.schema = schema = self.definition.schema
        self.binder = Binder(schema, resolve_class)
        self._roles = [argument.role for argument in schema.arguments]
        self._has_objects = schema.is_vararg or Role.OBJECT in self._roles
        self._returns_arrays = not (schema.written or schema.is_varret) and all(
            result.role is Role.OPERAND for result in schema.returns
        )
        self._is_plain = (
            self._returns_arrays and not self._has_objects and _can_be_traced(self.definition)
        )
        leading = [*self._roles[: schema.positional_count], Role.ATTRIBUTE]
        self.direct_count = leading.index(Role.ATTRIBUTE) if self._is_plain else -1
        """A call with no more arguments than this, all by position, can go to `direct`."""
        self.is_direct = self._is_plain
        """Whether any call can. That ends with the first attribute that jit's cache may mistake."""
        self._hides_results = False
        self._carries_handles = False
        """Whether an eager call passes handles at run time, which only NumPy kernels can take."""
        self.follow(entry.current())
        self.routes: dict[tuple[Any, ...], Route] = {}
        """By the number of positional arguments, then the keywords."""

    def follow(self, table: Table) -> None:
        """Takes note of the kernels and rules that its definition has now."""
        kinds = {kernel.kind for kernel in table.kernels.values()}
        self._carries_handles = self._has_objects and kinds == {"numpy"}

    @functools.cached_property
    def direct(self) -> Callable[..., Any]:
        """A jitted function whose static arguments are the attributes."""
        static = {i: a for i, a in enumerate(self.schema.arguments) if a.role is Role.ATTRIBUTE}
        positions = [index for index, argument in static.items() if not argument.kwarg_only]
        names = {name for a in static.values() for name in (a.name, a.python_name)}

        def run(*args: Any, **kwargs: Any) -> Any:
            attributes = [args[index] for index in positions if index < len(args)]
            attributes += [kwargs[name] for name in names & kwargs.keys()]
            if not all(map(_is_unmistakable, attributes)):
                raise TypeError("this call needs a route")
            return pack(self.schema, self._functional(self.binder.bind(args, kwargs)))

        return self._jit(run, static_argnums=positions, static_argnames=names)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Takes any call, and prepares a route for the next one like it."""
        values = self.binder.bind(args, kwargs)
        if self._is_plain and (program := self._add_program(args, kwargs)):
            return program()
        if self._carries_handles and self._suits_direct(values):
            args, kwargs = split_arguments(self.schema, values)
            try:
                return self.direct(*args, **kwargs)
            except Exception as error:  # The general way then finds out what is in the way.
                if is_kernel_failure(error):
                    raise
        written = self.schema.written
        for index in written:
            if not all(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(values[index])):
                text = (
                    f"`{self.schema.arguments[index].name}` is written to, so an update to "
                    f"{describe(values[index])} would be lost. Pass `jax.new_ref(...)`, or call "
                    "`op.functional(...)`, which returns the new values"
                )
                raise ArgumentError(message(self.schema, text))
        return pack(self.schema, self._run(values, writes=bool(written)))

    def _suits_direct(self, values: list[Any]) -> bool:
        """Whether an eager call's only objects are handles, which `jit` takes as they are."""
        return (
            self._returns_arrays
            and len(values) == len(self._roles)
            and compat.is_eager()
            and all(
                role is Role.OPERAND
                or (_is_portable if role is Role.OBJECT else _is_unmistakable)(value)
                for role, value in zip(self._roles, values)
            )
        )

    def functional(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return pack(self.schema, self._run(self.binder.bind(args, kwargs), writes=False))

    def _run(self, values: list[Any], writes: bool) -> Sequence[Any]:
        if self.definition.composite:
            return self._writing(values) if writes else self._composite(values)
        # A Ref may enter a jitted function only once, and one that is written may be read too.
        kept = self.schema.written if writes else ()
        values = [value if i in kept else _read(value) for i, value in enumerate(values)]
        if self._carries_handles and compat.is_eager() and any(map(_is_portable, values)):
            try:
                return self._compiled([_carried(value) for value in values], writes)
            except Exception as error:
                if is_kernel_failure(error):
                    raise
            # A shape rule or a `when` reads a handle, unless the call is wrong and raises again.
            results = self._compiled(values, writes)
            self._carries_handles = False
            return results
        return self._compiled(values, writes)

    def _compiled(self, values: list[Any], writes: bool) -> Sequence[Any]:
        template, operands = Template.split(self._roles, values)
        results, arrays = self._general(template, writes, *operands)
        return results.fill(arrays)

    def _composite(self, values: list[Any]) -> Sequence[Any]:
        """Runs the body step by step, or as one program if it hides a result with no derivative.

        Eager forward mode computes the tangent of each step's every result. A program drops those
        that nothing reads.
        """
        if not self._hides_results or compat.is_eager():
            try:
                return self._functional(values)
            except OmittedResultError:
                self._hides_results = True
        template, operands = Template.split([], list(map(_read, values)))
        results, arrays = self._general(template, False, *operands)
        return results.fill(arrays)

    @functools.cached_property
    def _general(self) -> Callable[..., Any]:
        returns = () if self.definition.composite else self.schema.functional_returns
        roles = [result.role for result in returns]

        def run(template: Template, writes: bool, *operands: Any) -> Any:
            values = template.fill(operands)
            return Template.split(roles, (self._writing if writes else self._functional)(values))

        return self._jit(run, static_argnums=1)

    def _add_program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Jits the call with its attributes fixed, and returns it ready to run."""
        roles = {n: a.role for a in self.schema.arguments for n in (a.name, a.python_name)}
        count, names, given = len(args), tuple(kwargs), (*args, *kwargs.values())
        is_operand = [
            role is Role.OPERAND for role in (*self._roles[:count], *map(roles.get, names))
        ]
        route = self.routes.setdefault((count, *names), Route(is_operand))
        attributes, operands = route.attributes(given), route.operands(given)
        if not all(map(_is_unmistakable, attributes)):
            self.is_direct = False
        if not all(isinstance(leaf, _PLAIN) for leaf in jax.tree.leaves(attributes)) or not all(
            isinstance(leaf, (jax.Array, np.ndarray, *_PLAIN)) for leaf in jax.tree.leaves(operands)
        ):
            return None
        copies = jax.tree.map(lambda leaf: leaf, attributes)  # The caller may edit a list later.

        def run(*traced: Any) -> Any:
            supplies = {True: iter(traced), False: iter(copies)}
            merged = [next(supplies[flag]) for flag in is_operand]
            values = self.binder.bind(merged[:count], dict(zip(names, merged[count:])))
            return pack(self.schema, self._functional(values))

        if len(route.programs) >= _MAX_PROGRAMS:
            route.programs.clear()
        program = route.programs.setdefault(repr(attributes), self._jit(run))
        return functools.partial(program, *operands)

    def _jit(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        fn.__name__ = fn.__qualname__ = self._entry.name
        return jax.jit(fn, inline=compat.inline_when_traced, **options)

    def _writing(self, values: list[Any]) -> Sequence[Any]:
        results = self._functional(values.copy())
        for argument, result in self.schema.written.items():
            for ref, new in zip(*map(jax.tree.leaves, (values[argument], results[result]))):
                ref[...] = new
        return results[: len(self.schema.returns)]

    def _functional(self, values: list[Any]) -> Sequence[Any]:
        """An entry for each functional return."""
        schema, definition = self.schema, self.definition
        table = self._entry.read()
        if table.definition is not definition:
            # Another thread has just redefined it, and the trace around this call must not last.
            self._entry.invalidate()
        policy = table.interfaces.get(Autocast)
        for index, role in enumerate(self._roles):
            if role is Role.OPERAND:
                values[index] = _read(values[index])
        if policy and contexts.autocast_dtype.value is not None:
            values = _autocast(schema, policy, values)
        if not definition.composite:
            handles.check_unchanged(table, values)
            call, operands = self._primitive().stage(_widened(schema, values))
            arrays = call.bind(*operands)
            results = infer(call, tuple(map(jax.typeof, operands))).results.fill(arrays)
            return handles.with_origins(table, results, operands)
        shapes = verified_shapes(definition, values)
        if self._has_objects and not compat.is_eager():
            with traced_on(values):
                returned = run_user_code(schema, definition.body, values)
        else:
            returned = run_user_code(schema, definition.body, values)
        results = list(unpack(schema, returned, "its body"))
        shapes.check_results(results, "its body", resolve_class)
        return results


def _can_be_traced(definition: Definition) -> bool:
    """A composite's body must see the values that it is given, unless it is jitted anyway."""
    types = (part for argument in definition.schema.arguments for part in argument.type.walk())
    is_jitted = isinstance(definition.body, jax.stages.Wrapped) and NamedType("Scalar") not in types
    return is_jitted or not definition.composite


def _is_unmistakable(value: Any) -> bool:
    """Whether type and `==` identify it. They take 0.0 for -0.0 and (1,) for (1.0,)."""
    if type(value) is float:
        return abs(value) > 0
    return value is None or type(value) in (bool, int, str)


def _getter(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _is_portable(value: Any) -> bool:
    return type(value) in carried.CLASSES


def _carried(value: Any) -> Any:
    return Carried(type(value), tokens.token_of(value)) if _is_portable(value) else value


def _read(value: Any) -> Any:
    """`value` with the contents of each Ref in its place."""
    if isinstance(value, (list, dict)):
        return jax.tree.map(lambda x: x[...] if isinstance(x, jax.Ref) else x, value)
    return value[...] if isinstance(value, jax.Ref) else value


def _widened(schema: Schema, values: list[Any]) -> list[Any]:
    """Casts a Python number to the family that its argument declares: 2 to 2.0 for `Float<>`."""

    def widen(family: str, value: Any) -> Any:
        aval = jax.typeof(value)
        dtype = admit(family, aval.dtype, aval.weak_type)
        if dtype is None or dtype == aval.dtype:
            return value
        stays_weak = jnp.result_type(value, 1.0) == dtype and family in ("Float", "Inexact")
        return value * 1.0 if stays_weak else jax.lax.convert_element_type(value, dtype)

    for index, argument in enumerate(schema.arguments):
        if argument.tensor_type is not None:
            widen_leaf = functools.partial(widen, argument.tensor_type.dtypes)
            values[index] = jax.tree.map(widen_leaf, values[index])
    return values


def _autocast(schema: Schema, policy: Autocast, values: list[Any]) -> list[Any]:
    def is_cast(leaf: Any) -> bool:
        aval = jax.typeof(leaf)
        narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype != np.float64
        return narrow and not (aval.weak_type and aval.ndim == 0)

    indices = [i for i, a in enumerate(schema.arguments) if a.tensor_type and not a.is_write]
    found = [jax.typeof(x).dtype for i in indices for x in jax.tree.leaves(values[i]) if is_cast(x)]
    dtype = {
        Autocast.LOWER: contexts.autocast_dtype.value,
        Autocast.FLOAT32: np.float32,
        Autocast.PROMOTE: found[0] if len(set(found)) == 1 else np.float32,
    }[policy]
    for index in indices:
        values[index] = jax.tree.map(
            lambda x: jax.lax.convert_element_type(x, dtype) if is_cast(x) else x, values[index]
        )
    return values
