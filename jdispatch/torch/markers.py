"""Operators that carry facts about gradients through PyTorch's graphs, and their meaning in JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from jdispatch.errors import DerivativeError

_library = torch.library.Library("jdispatch", "FRAGMENT")


def _define(schema: str, fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, fake, "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.jdispatch, name).default


REGRADED = _define(
    "regraded(Tensor value, Tensor like) -> Tensor", lambda value, like: torch.empty_like(value)
)
"""`value`, with the gradient of `like`."""

FUNCTION = _define(
    "function(Tensor[] outputs, Tensor[] inputs, SymInt[] sizes, str name, int call) -> Tensor[]",
    lambda outputs, *_: [torch.empty_like(output) for output in outputs],
)
"""`outputs`, as the `torch.autograd.Function` called `name` made them from `inputs`."""

LOST = -1
"""The `call` of a function whose `backward` the export did not keep."""

Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]
"""From a call's inputs, its sizes and its outputs' cotangents to a gradient for each input."""


@dataclasses.dataclass(frozen=True)
class Functions:
    """What `FUNCTION` means, given the `backward` of each call."""

    backwards: Sequence[Backward] = ()

    def __call__(
        self, outputs: list[Any], inputs: list[Any], sizes: list[Any], name: str, call: int
    ) -> list[Any]:
        outputs = jax.lax.stop_gradient(outputs)
        if call == LOST:
            why = (
                f"`torch.export.export` dropped the `backward` of the autograd function {name}, so "
                "the model can't be differentiated through it. Convert the model with "
                "`jdispatch.torch.from_module`, which keeps it"
            )
            return _refusing(why, outputs, inputs)

        @jax.custom_vjp
        def function(outputs: list[Any], inputs: list[Any]) -> list[Any]:
            return outputs

        once = f"the autograd function {name} can be differentiated only once"

        def pull(inputs: list[Any], cotangents: list[Any]) -> tuple[None, list[Any]]:
            point, directions = jax.lax.stop_gradient((inputs, cotangents))
            gradients = self.backwards[call](point, sizes, directions)
            return None, _refusing(once, list(gradients), [*inputs, *cotangents])

        function.defvjp(lambda outputs, inputs: (_refusing(once, outputs, inputs), inputs), pull)
        return function(outputs, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refusing(why: str, values: list[Any], sources: list[Any]) -> list[Any]:
    """`values`, whose derivative by `sources` is unknown."""
    return values


@_refusing.defjvp
def _(why: str, primals: Any, tangents: Any) -> Any:
    raise DerivativeError(why)
