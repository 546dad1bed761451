"""A program as plain data, and its evaluation."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jdispatch.importing import blaming


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str


@dataclasses.dataclass(frozen=True)
class Step:
    """`result = fn(*args, **kwargs)`, where a `Variable` at any depth stands for its value."""

    result: Variable
    kind: str
    """The operator's name, such as "aten::add.Tensor"; empty for a step made of others."""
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
        if not self.kind:
            return self.fn(*args, **kwargs)
        with blaming(f"PyTorch's {self.kind}" + (self.module and f" of `{self.module}`")):
            return self.fn(*args, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: Any

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.inputs, arguments, strict=True))
        # Outside `jit`, each array is freed after the last step that reads it.
        last = {v: step for step in self.steps for v in step.operands}
        kept = set(variables(self.outputs))
        for step in self.steps:
            values[step.result] = step.run(values)
            for variable in set(step.operands) - kept:
                if last[variable] is step:
                    del values[variable]
        return fill(self.outputs, values)


def variables(tree: Any) -> Iterator[Variable]:
    return (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Variable))


def fill(tree: Any, values: Mapping[Variable, Any]) -> Any:
    return jax.tree.map(lambda leaf: values[leaf] if isinstance(leaf, Variable) else leaf, tree)
