"""For operators whose gradient in PyTorch is not that of the formula that gives their value."""

import jax
from jax import Array


@jax.custom_jvp
def with_gradient_of(value: Array, like: Array) -> Array:
    """`value`, with the derivatives of `like`."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))
