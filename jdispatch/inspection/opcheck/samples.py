"""Makes up the operands of a call whose real ones can't be had."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import ShapeError
from jdispatch.inspection.opcheck.subject import SEED, like
from jdispatch.inspection.recording import Recorded
from jdispatch.primitive.template import Template
from jdispatch.registry.table import Rule
from jdispatch.schema import describe, is_key, message


def filled_in(call: Recorded) -> list[jax.Array]:
    """The real operands if all are known; else the sampler's; else the known ones and noise."""
    types, rng = call.site.operand_types, np.random.default_rng(SEED)
    sampler = call.site.call.entry.read().rules.get(Rule.SAMPLER)
    if sampler and any(value is None for value in call.values):
        return [like(t, x) for t, x in zip(types, _sampled(call, sampler, rng))]
    return [like(t, _noise(t, rng)) if x is None else x for t, x in zip(types, call.values)]


def _sampled(recorded: Recorded, sampler: Any, rng: np.random.Generator) -> Sequence[Any]:
    call, types = recorded.site.call, recorded.site.operand_types
    values = call.apply(sampler, types, rng)
    values = values if isinstance(values, tuple) else (values,)
    _, arrays = Template.split([argument.role for argument in call.schema.arguments], values)
    if [jnp.shape(x) for x in arrays] != [t.shape for t in types]:
        text = (
            f"the sampler returned {describe(values)}, but must return a tuple of arguments like "
            f"({recorded.site.arguments})"
        )
        raise ShapeError(message(call.schema, text))
    return arrays


def _noise(wanted: jax.ShapeDtypeStruct, rng: np.random.Generator) -> Any:
    if is_key(wanted.dtype):
        data = jax.eval_shape(jax.random.key_data, wanted)
        return jax.random.wrap_key_data(rng.integers(2**32, size=data.shape, dtype=data.dtype))
    if jnp.issubdtype(wanted.dtype, jnp.inexact):
        return rng.standard_normal(wanted.shape)
    # An integer may be an index or an offset, and zero is the likeliest to be valid.
    return rng.integers(2 if wanted.dtype == bool else 1, size=wanted.shape)
