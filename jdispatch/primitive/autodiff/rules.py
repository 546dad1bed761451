"""Calls a user's JVP and VJP rules on flat values, and checks what they return."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jdispatch.errors import DerivativeError, ShapeError
from jdispatch.primitive import avals
from jdispatch.primitive.abstract import Inferred
from jdispatch.primitive.call import Call
from jdispatch.primitive.sharding.varying import inline
from jdispatch.primitive.template import Template
from jdispatch.primitive.tracing import pack, unpack
from jdispatch.registry.carried import Carried
from jdispatch.registry.table import Rule, Table
from jdispatch.schema import Role, describe, message


class IncompleteRuleError(DerivativeError):
    """A rule leaves out a derivative that is needed."""


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The derivative of a call's floating-point results by the operands in `moving`.

    `point` is every operand, then every result. Tangents are those of `moving`, and cotangents
    those of `outputs`.
    """

    call: Call
    table: Table
    operands: tuple[ShapedArray, ...]
    inferred: Inferred
    moving: tuple[int, ...]

    @property
    def outputs(self) -> list[int]:
        return [i for i, aval in enumerate(self.inferred.avals) if avals.is_inexact(aval)]

    @property
    def input_types(self) -> tuple[ShapedArray, ...]:
        return tuple(self.operands[index] for index in self.moving)

    @property
    def output_types(self) -> tuple[ShapedArray, ...]:
        return tuple(self.inferred.avals[index] for index in self.outputs)

    def by_jvp_rule(self, point: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """`None` for each result that the rule gives no tangent."""
        given = dict(zip(self.moving, tangents))
        flat = [
            given[i] if i in given else ad.zeros_like_aval(a) if avals.is_inexact(a) else None
            for i, a in enumerate(self.operands)
        ]
        values = self.call.arguments.fill(flat)
        returned = self._apply(Rule.JVP, point, tuple(values[i] for i in self._entries()))
        results = unpack(self.table.schema, returned, "the JVP rule")
        names = [f"result {index}" for index in range(len(results))]
        found = self._flatten(Rule.JVP, self.inferred.results, dict(enumerate(results)), names)
        return [self._checked(Rule.JVP, *found[i], self.inferred.avals[i]) for i in self.outputs]

    def by_vjp_rule(self, point: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        found = self.named_gradients(point, cotangents)
        for name, gradient in found:
            if gradient is None:
                text = (
                    f"can't be differentiated by {name}: the VJP rule returned None for it. If "
                    "that derivative is zero, return `jnp.zeros_like(...)`; if it is not wanted, "
                    "pass the argument through `jax.lax.stop_gradient`"
                )
                raise IncompleteRuleError(message(self.table.schema, text))
        return [gradient for _, gradient in found]

    def named_gradients(
        self, point: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[tuple[str, Any]]:
        """For each moving operand, its argument's name and what the VJP rule gives, or `None`."""
        given = dict(zip(self.outputs, cotangents))
        flat = [
            given[i] if i in given else np.zeros(aval.shape, jax.dtypes.float0)
            for i, aval in enumerate(self.inferred.avals)
        ]
        entries = self._entries()
        returned = self._apply(
            Rule.VJP, point, pack(self.table.schema, self.inferred.results.fill(flat))
        )
        names = [f"`{argument.name}`" for argument in self.table.schema.arguments]
        names += [f"argument {i}" for i in range(len(names), len(self.call.arguments.trees))]
        if not isinstance(returned, tuple | list) or len(returned) != len(entries):
            text = (
                f"the VJP rule returned {describe(returned)}, but must return a tuple with one "
                f"entry for each of {', '.join(names[entry] for entry in entries)}"
            )
            raise ShapeError(message(self.table.schema, text))
        found = self._flatten(Rule.VJP, self.call.arguments, dict(zip(entries, returned)), names)
        return [
            (found[i][0], self._checked(Rule.VJP, *found[i], self.operands[i])) for i in self.moving
        ]

    def _entries(self) -> list[int]:
        """The arguments that have an entry among tangents: tensors, scalars and pytrees."""
        roles = [argument.role for argument in self.table.schema.arguments]
        owners = set(self.call.arguments.owners())
        return [
            index
            for index, tree in enumerate(self.call.arguments.trees)
            if (node := tree.node_data()) is None or node[0] is not Carried
            if index in owners
            or (index < len(roles) and roles[index] is not Role.ATTRIBUTE and node)
        ]

    def _apply(self, rule: Rule, point: Sequence[Any], first: Any) -> Any:
        count, schema, keywords = len(self.operands), self.table.schema, {}
        is_asked = "needs_grad" in inspect.signature(self.table.rules[rule]).parameters
        if is_asked and "needs_grad" not in schema.signature.parameters:
            owners = self.call.arguments.owners()
            wanted = {owners[index] for index in self.moving}
            keywords["needs_grad"] = tuple(entry in wanted for entry in self._entries())

        def run(point: Sequence[Any], leaves: Sequence[Any]) -> Any:
            output = pack(schema, self.inferred.results.fill(point[count:]))
            (given,) = layout.fill(leaves)
            returned = self.call.apply(
                self.table.rules[rule], point[:count], given, output, **keywords
            )
            return Template.split([], [returned])

        layout, leaves = Template.split([], [first])
        template, arrays = inline(run, list(point), leaves)
        return template.fill(arrays)[0]

    def _flatten(
        self, rule: Rule, template: Template, values: dict[int, Any], names: Sequence[str]
    ) -> list[tuple[str, Any]]:
        """What the rule gave for each hole of `template`, with the name of the value around it."""
        found = []
        for index, name in enumerate(names):
            try:
                found += [(name, leaf) for leaf in template.pick(index, values.get(index))]
            except ValueError as error:
                text = f"what the {rule} returned for {name} is not laid out like it: {error}"
                raise ShapeError(message(self.table.schema, text)) from None
        return found

    def _checked(self, rule: Rule, name: str, value: Any, aval: ShapedArray) -> Any:
        if value is None or getattr(value, "dtype", None) == jax.dtypes.float0:
            return None
        is_array = isinstance(value, jax.Array | np.ndarray | np.number | int | float | complex)
        if not is_array or jnp.shape(value) != aval.shape:
            text = f"the {rule} returned {describe(value)} for {name}, which is {describe(aval)}"
            raise ShapeError(message(self.table.schema, text))
        if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
            value = jnp.real(value)
        with self.call.settings.reopened():
            value = jnp.asarray(value)
            return avals.conform(
                value if value.dtype == aval.dtype else value.astype(aval.dtype), aval
            )
