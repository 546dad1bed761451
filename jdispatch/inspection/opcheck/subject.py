"""One call of an operator as a function of flat arrays, which checks can vary and transform."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.api.operators import Operator, entry_of
from jdispatch.api.scopes import autocast
from jdispatch.inspection.comparison import Tolerance
from jdispatch.primitive.template import Template
from jdispatch.primitive.tracing import unpack
from jdispatch.registry.carried import is_carried
from jdispatch.registry.objects import is_handle
from jdispatch.registry.table import Table
from jdispatch.schema import split_arguments

KERNEL_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
"""What a compiled program raises when a host kernel does: `jit` has two ways to run one."""
SEED = 0x6A64
"""Not a small number, lest a random direction equal the caller's own random data."""


class Failed(Exception):
    """A check found a fault."""


class Skipped(Exception):
    """A check does not apply, or can't decide."""


Check = tuple[str, Callable[[], None]]
"""A name, and a function that returns if the check passes."""


class Outcomes:
    """What became of each check that was run."""

    def __init__(self) -> None:
        self.passed: list[str] = []
        self.skipped: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.cause: BaseException | None = None

    @contextlib.contextmanager
    def noting(self, name: str) -> Iterator[None]:
        """Notes why the block ended, if it ended early."""
        try:
            yield
        except Skipped as skipped:
            self.skipped[name] = str(skipped)
        except Failed as failed:
            self.failed[name], self.cause = str(failed), self.cause or failed.__cause__
        except Exception as error:  # Whatever the user's code raises is a finding.
            self.failed[name], self.cause = f"{type(error).__name__}: {error}", self.cause or error

    def run(self, *checks: Check) -> None:
        for name, check in checks:
            with self.noting(name):
                check()
                self.passed.append(name)


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """Turns off what makes kernels round differently, and lets poisoned outputs hold NaN."""
    with jax.default_matmul_precision("highest"), autocast(None), jax.debug_nans(False):
        yield


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    operator: Operator[..., Any]
    arguments: Template
    originals: Sequence[jax.Array]
    tolerance: Tolerance

    @property
    def table(self) -> Table:
        return entry_of(self.operator).current()

    def operands(self, device: Any = None) -> list[jax.Array]:
        """Fresh copies, so that a kernel that writes to its inputs harms nothing else."""
        return jax.device_put(list(self.originals), device, may_alias=False)

    def spelled(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return split_arguments(self.table.schema, self.arguments.fill(operands))

    @property
    def function(self) -> Callable[..., Any]:
        """The operator, in its functional form if it writes to an argument."""
        return self.operator.functional if self.table.schema.written else self.operator

    def results(self, *operands: Any) -> tuple[Template, list[Any]]:
        args, kwargs = self.spelled(operands)
        schema = self.table.schema
        results = unpack(schema, self.function(*args, **kwargs), "the operator")
        # Each run makes handles of its own, which no check can compare.
        results = tuple(None if is_handle(x) or is_carried(x) else x for x in results)
        return Template.split([result.role for result in schema.functional_returns], results)

    def run(self, *operands: Any) -> list[Any]:
        return self.results(*operands)[1]

    @functools.cached_property
    def compiled(self) -> Any:
        return jax.jit(self.run)

    @functools.cached_property
    def expected(self) -> list[Any]:
        return self.compiled(*self.operands())

    def groups(self) -> dict[str, list[int]]:
        """The flat operands of each argument that has any, by its name."""
        names = [argument.name for argument in self.table.schema.arguments]
        groups: dict[str, list[int]] = {}
        for index, owner in enumerate(self.arguments.owners()):
            name = f"`{names[owner]}`" if owner < len(names) else f"argument {owner}"
            groups.setdefault(name, []).append(index)
        return groups

    def require_same(self, what: str, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        if text := self.tolerance.difference(actual, expected):
            raise Failed(f"{what}, {text}")


def replaced(values: Sequence[Any], indices: Sequence[int], new: Sequence[Any]) -> list[Any]:
    given = dict(zip(indices, new))
    return [given.get(index, value) for index, value in enumerate(values)]


def like(array: Any, values: Any) -> jax.Array:
    """`values` with the type of `array`, weak or not, so that nothing compiles again."""
    if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        values = np.asarray(values).astype(array.dtype)
    if array.weak_type and not array.shape:
        values = values.item()
    return jax.device_put(values, array.sharding if getattr(array, "committed", False) else None)
