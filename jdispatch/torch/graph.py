"""A program as plain data, and its evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

import jdispatch as jd
from jdispatch.importing import accelerated, blaming, in_64_bits, is_double, is_wide
from jdispatch_kernels.aten import random_key


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str


@dataclasses.dataclass(frozen=True)
class Check:
    """The value of an assertion's step. The graph's results wait for it."""

    holds: jax.Array
    message: str

    def passed(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value
        check = functools.partial(jd.ops.prim.checked, value, self.holds, self.message)
        return in_64_bits(check, is_double(value.dtype)) if is_wide(value.dtype) else check()


@dataclasses.dataclass(frozen=True)
class Step:
    """`result = fn(*args, **kwargs)`, where a `Variable` at any depth stands for its value."""

    result: Variable
    kind: str
    """The operator's name, such as "aten::add.Tensor"."""
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    module: str = ""
    """The path of the `torch.nn.Module` that made the call."""

    @property
    def operands(self) -> list[Variable]:
        return list(variables((self.args, self.kwargs)))

    def run(self, values: Mapping[Variable, Any]) -> Any:
        args, kwargs = fill((self.args, self.kwargs), values)
        with blaming(f"PyTorch's {self.kind}" + (self.module and f" of `{self.module}`")):
            return self.fn(*args, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: Any

    def __call__(self, *arguments: Any, key: Any = None) -> Any:
        """As `run`, but traced, so that steps can be fused."""
        layout = []

        def arrays() -> list[jax.Array]:
            leaves, tree = jax.tree.flatten(self.run(*arguments, key=key))
            layout.extend([tree, [None if isinstance(x, jax.Array) else x for x in leaves]])
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        found = iter(accelerated(arrays))
        tree, numbers = layout
        return tree.unflatten([next(found) if x is None else x for x in numbers])

    def run(self, *arguments: Any, key: Any = None) -> Any:
        """Runs one step at a time. Those that draw random numbers share `key`."""
        if key is not None:
            with random_key(key):
                return self.run(*arguments)
        values = dict(zip(self.inputs, arguments, strict=True))
        # Outside `jit`, each array is freed after the last step that reads it.
        last = {v: step for step in self.steps for v in step.operands}
        kept = set(variables(self.outputs))
        checks = []
        for step in self.steps:
            values[step.result] = step.run(values)
            if isinstance(values[step.result], Check):
                checks.append(values[step.result])
            for variable in set(step.operands) - kept:
                if last[variable] is step:
                    del values[variable]
        results = fill(self.outputs, values)
        for check in checks:
            results = jax.tree.map(check.passed, results)
        return results


def variables(tree: Any) -> Iterator[Variable]:
    return (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Variable))


def fill(tree: Any, values: Mapping[Variable, Any]) -> Any:
    return jax.tree.map(lambda leaf: values[leaf] if isinstance(leaf, Variable) else leaf, tree)
