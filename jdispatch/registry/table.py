"""An operator's dispatch table: an immutable view of all that is registered for it."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jdispatch.errors import RegistrationError
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, SelfDescribingKernel
from jdispatch.registry.kernel import CATCH_ALL, Kernel
from jdispatch.registry.origin import Origin
from jdispatch.registry.traits import Trait
from jdispatch.schema import Schema, check_signature, message

T = TypeVar("T", bound=Trait)


class Rule(enum.Enum):
    """The kinds of rule, each with its title and the parameters that precede the arguments."""

    SHAPE = ("shape rule", ())
    VJP = ("VJP rule", ("cotangent", "output"))
    JVP = ("JVP rule", ("tangents", "output"))
    DIFFERENCES = ("finite differences", ())
    """Its value is no function but the step, or 0 for one that suits each element."""
    VMAP = ("vmap rule", ("axis_size", "in_batched"))
    SAMPLER = ("sampler", ("rng",))

    def __str__(self) -> str:
        return self.value[0]

    def check(self, schema: Schema, fn: Callable[..., Any]) -> None:
        if self is Rule.DIFFERENCES:
            return
        if isinstance(fn, ForeignKernel):
            text = (
                f"JAX traces a {self}, so it can't be a {fn.kind} kernel. Make that the kernel of "
                "an operator of its own, and call this operator from the rule"
            )
            raise RegistrationError(message(schema, text))
        optional = ("needs_grad",) if self in (Rule.VJP, Rule.JVP) else ()
        title, leading = self.value
        check_signature(schema, fn, title, leading, optional)


def code_digest(fn: Any) -> str:
    """A digest of a kernel's code, of any kind."""
    return fn.fingerprint() if isinstance(fn, ForeignKernel) else fingerprint(fn)


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    schema: Schema
    origin: Origin
    body: Any = None
    """The catch-all kernel that came with the definition, or a composite's expansion."""
    traits: tuple[Trait, ...] = ()
    composite: bool = False
    preferred: bool = False

    @functools.cached_property
    def meaning(self) -> tuple[Any, ...]:
        """As it was when first asked for: the body's helpers may have been replaced since."""
        return self.schema, self.composite, self.body and code_digest(self.body)

    def agrees_with(self, other: "Definition | None") -> bool:
        """Whether kernels and rules written for one hold for the other."""
        return other is self or (other is not None and other.meaning == self.meaning)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    definition: Definition
    kernels: Mapping[str, Kernel]
    """By name, oldest first."""
    rules: Mapping[Rule, Any]
    interfaces: Mapping[type, Any]

    @property
    def schema(self) -> Schema:
        return self.definition.schema

    @property
    def reference(self) -> Kernel | None:
        """The catch-all kernel, if JAX can trace it."""
        kernel = self.kernels.get(CATCH_ALL)
        return None if kernel is None or kernel.is_foreign else kernel

    @property
    def self_describing(self) -> Any:
        """The first kernel that can tell result types and derivatives itself, if there is one."""
        kernels = self.kernels.values()
        return next((k for k in kernels if isinstance(k.fn, SelfDescribingKernel)), None)

    @property
    def functions(self) -> list[Any]:
        """The Python code of its body, kernels and rules."""
        kernels = self.kernels.values()
        parts = [self.definition.body, *self.rules.values()]
        parts += [part for kernel in kernels for part in (kernel.fn, kernel.when)]
        return [x.python_code() if isinstance(x, ForeignKernel) else x for x in parts]

    @property
    def has_derivative_rule(self) -> bool:
        return not {Rule.JVP, Rule.VJP, Rule.DIFFERENCES}.isdisjoint(self.rules)

    def trait(self, kind: type[T]) -> T | None:
        return next((t for t in self.definition.traits if isinstance(t, kind)), None)
