"""What a kernel that JAX can't trace owes the dispatcher, and what it is told about a call."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax

from jdispatch.errors import ArgumentError
from jdispatch.schema import Schema


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One call of a foreign kernel, in types alone.

    Each array is a `jax.ShapeDtypeStruct`. "Flat" order is that of `jax.tree.leaves`, counting
    only those.
    """

    schema: Schema
    kernel_name: str
    platform: str
    arguments: tuple[Any, ...]
    """The bound arguments in the schema's order, then any extra ones of a variadic schema."""
    results: tuple[Any, ...]
    """One entry for each of `schema.functional_returns`."""
    aliases: Mapping[int, int]
    """Flat operand index to flat result index, for the arguments that are written to."""
    batch_shape: tuple[int, ...] | None
    """The broadcast batch axes if the operator is `Batched` or `Elementwise`."""
    core_ranks: tuple[int | None, ...]
    """For each flat operand, how many axes follow its batch axes; `None` if it has no such axes."""
    summed: tuple[int, ...]
    """The flat results that have no batch axes and are sums over them."""
    ordered: bool
    """Whether the operator has the `SideEffect` trait."""
    poison: bool
    """Whether outputs that are normally left uninitialized must arrive full of garbage."""

    @property
    def profile_name(self) -> str:
        return f"{self.schema.full_name}.{self.kernel_name}"


class ForeignKernel(abc.ABC):
    """A kernel that XLA calls as an opaque function."""

    kind: str
    """How reports name the kernel's language, such as `"numba"`."""
    platforms: tuple[str, ...] | None = ("cpu",)
    """Where it can run; `None` leaves that to its registration."""
    function: Any = None
    """The Python function behind it, if any. It supplies the docstring and the annotations."""
    needs_batch: bool = False
    """Whether it works on parts of the batch axes."""

    @abc.abstractmethod
    def check(self, schema: Schema) -> None:
        """Raises `RegistrationError` if this kernel can never serve `schema`."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest of the kernel's code and options as they are now."""

    def lasting_fingerprint(self) -> str:
        """As `fingerprint`, but equal in every process, even if it must leave something out."""
        return self.fingerprint()

    @abc.abstractmethod
    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Traces the call on the flat operands and returns the flat results."""

    def refusal(self, call: KernelCall) -> str | None:
        """Why this kernel must be passed over for `call`, if it must. Compiles nothing."""
        return None

    def python_code(self) -> Any:
        """The functions that the kernel is made from, as far as they are loaded."""
        return self.function

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            f"{self!r} can't be called on its own. Register it on an operator with "
            "`register_kernel` or `jd.op`, and call that; `jd.use_kernel` picks the kernel"
        )

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", None)
        return f"<{self.kind} kernel {name}>" if name else f"<{self.kind} kernel>"


class SelfDescribingKernel(ForeignKernel):
    """A kernel that can give result types and derivatives, for an operator that has no others."""

    @abc.abstractmethod
    def result_types(self, schema: Schema, values: Sequence[Any]) -> tuple[Any, ...]:
        """As `KernelCall.results`, for arguments as in `KernelCall.arguments`."""

    @abc.abstractmethod
    def push(
        self, call: KernelCall, operands: Sequence[jax.Array], tangents: Mapping[int, jax.Array]
    ) -> Sequence[jax.Array]:
        """The floating-point results' tangents, in a form that JAX can transpose."""


def python_function(kernel: Any) -> Any:
    """The function behind a kernel of any kind; `None` if it has none."""
    return kernel.function if isinstance(kernel, ForeignKernel) else kernel
