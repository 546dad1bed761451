"""What an operator's equation records, apart from its operands."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jdispatch.base import compat
from jdispatch.errors import DispatchError
from jdispatch.primitive import avals
from jdispatch.primitive.template import Template
from jdispatch.registry import contexts
from jdispatch.registry.entry import Entry
from jdispatch.registry.objects import traced_on
from jdispatch.registry.traits import SideEffect
from jdispatch.schema import PADDING_ADVICE, Argument, Role, Schema, message, split_arguments

CALL = "@call"
"""The parameter that holds the `Call`. Each attribute is a parameter too, under its own name."""

_TRACED_ADVICE = (
    "JAX traces kernels and rules, so their tensors have no values. Use `jnp` and `jnp.where`, "
    "declare an argument that sets a shape or a branch as `int` or `bool`, or run a kernel in "
    "NumPy by putting `@jd.numpy_kernel` right above its `def`."
)
_FLAGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    compat.explicit_x64_dtypes,
    contexts.interpreting,
    contexts.racing,
)
# JAX passes an equation's parameters by keyword to functions that have these of their own.
_RESERVED = frozenset({
    "self", "prim", "primitive", "ctx", "eqn", "eqn_ctx", "cache_key", "effects", "ordered_effects",
    "avals_in", "avals_out", "inline", "lowering_rule", "platform_rules", "default_rule", "subfuns",
    "description", "_", "_prim", "_is_vjp", "_nonzeros",
})  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Settings:
    """The contexts that were open at the call. Kernels and rules are traced after they close."""

    pins: tuple[tuple[str, str], ...]
    poison: bool
    flags: tuple[Any, ...]

    @classmethod
    def current(cls) -> "Settings":
        return cls(contexts.pins.value, contexts.poison.value, tuple(flag.value for flag in _FLAGS))

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        pins = tuple(sorted(dict((*contexts.pins.value, *self.pins)).items()))
        wanted: list[tuple[Any, Any]] = [
            *zip(_FLAGS, self.flags),
            (contexts.pins, pins),
            (contexts.poison, self.poison),
            (contexts.autocast_dtype, None),
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.disable_jit(False))
            for flag, value in wanted:
                if flag.value != value:
                    stack.enter_context(flag(value))
            yield


@dataclasses.dataclass(frozen=True)
class Map:
    """A `vmap` that waits for the kernel to be chosen. Its axis leads each mapped operand."""

    size: Any
    mapped: tuple[bool, ...]
    spmd_name: Any = None
    mesh_axes: Any = None
    """The Explicit mesh axes that shard the mapped axis."""
    name: Any = None
    """The `axis_name`, by which a kernel's or rule's collectives refer to the mapped axis."""

    def vmap(self, fn: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
        return jax.vmap(fn, in_axes, 0, self.name, self.size, self.spmd_name)

    @property
    def axes(self) -> list[int | None]:
        return [0 if mapped else None for mapped in self.mapped]


@dataclasses.dataclass(frozen=True)
class Call:
    primitive: "OperatorPrimitive"
    arguments: Template
    settings: Settings
    maps: tuple[Map, ...] = ()
    """Innermost first."""

    @property
    def entry(self) -> Entry:
        return self.primitive.entry

    @property
    def schema(self) -> Schema:
        return self.entry.read().schema

    @property
    def pin(self) -> str | None:
        return dict(self.settings.pins).get(self.entry.name)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        trees, leaves = self.arguments.trees, self.arguments.leaves
        return {
            _parameter(argument): trees[index].unflatten(leaves[index])
            for index, argument in enumerate(self.schema.arguments)
            if argument.role is Role.ATTRIBUTE
        }

    def peeled(self) -> tuple["Call", Map]:
        """This call without its outermost map, and that map."""
        return dataclasses.replace(self, maps=self.maps[:-1]), self.maps[-1]

    def bind(self, *operands: Any) -> list[Any]:
        operands = avals.vary_alike(operands)
        return self.primitive.bind(*operands, **self.attributes, **{CALL: self})

    def apply(
        self, fn: Callable[..., Any], operands: Sequence[Any], *leading: Any, **keywords: Any
    ) -> Any:
        """Calls a traceable kernel or a rule on the schema's arguments, after `leading`."""
        values = self.arguments.fill(operands)
        with self.settings.reopened(), traced_on(values):
            return run_user_code(self.schema, fn, values, *leading, **keywords)


def _parameter(attribute: Argument) -> str:
    """The name of an attribute's parameter."""
    is_misread = attribute.name == "name" and str(attribute.type) != "str"  # JAX prints it as one.
    return f"@{attribute.name}" if is_misread or attribute.name in _RESERVED else attribute.name


def run_user_code(
    schema: Schema, fn: Callable[..., Any], values: Sequence[Any], /, *leading: Any, **keywords: Any
) -> Any:
    """Calls `fn` on bound arguments. An error that does not name an operator is given this one."""
    args, kwargs = split_arguments(schema, values)
    try:
        return fn(*leading, *args, **kwargs, **keywords)
    except Exception as error:
        if not isinstance(error, DispatchError):
            if (note := f"in {schema}") not in getattr(error, "__notes__", ()):
                error.add_note(note)
                if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                    error.add_note(_TRACED_ADVICE)
                    if isinstance(error, jax.errors.JAXIndexError) or "size" in str(error):
                        error.add_note(PADDING_ADVICE)
        elif "::" not in str(error).partition(" ")[0]:
            error.args = (message(schema, str(error)),)
        raise


class OperatorPrimitive(Primitive):
    multiple_results = True

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.name)
        self.entry = entry

    def stage(self, values: Sequence[Any]) -> tuple[Call, list[Any]]:
        """The call for bound arguments, and its operands."""
        roles = [argument.role for argument in self.entry.read().schema.arguments]
        template, operands = Template.split(roles, values)
        return Call(self, template, Settings.current()), operands

    def bind(self, /, *operands: Any, **params: Any) -> Any:
        """Also takes what a jaxpr pass would write: edited attributes, or no `Call` at all."""
        call = params.pop(CALL, None)
        if call is None or any(params.get(k) is not v for k, v in call.attributes.items()):
            call = self._with_attributes(call, operands, params)
        if self.entry.read().trait(SideEffect):
            compat.hoisting_frames(self)
        return super().bind(*operands, **call.attributes, **{CALL: call})

    def _with_attributes(
        self, call: Call | None, operands: Sequence[Any], attributes: dict[str, Any]
    ) -> Call:
        arguments = self.entry.read().schema.arguments
        if call is None:
            supply = iter(operands)
            values = [a.default if a.role is Role.ATTRIBUTE else next(supply) for a in arguments]
        else:
            values = call.arguments.fill(operands)
        for index, argument in enumerate(arguments):
            values[index] = attributes.get(_parameter(argument), values[index])
        staged, _ = self.stage(values)
        return staged if call is None else dataclasses.replace(call, arguments=staged.arguments)
