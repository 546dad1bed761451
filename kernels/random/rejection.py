"""What the samplers that reject some of their draws share."""

from typing import Any

import jax

from .threefry.keys import is_threefry

MANY = 256


def is_many(key: Any, parameter: Any) -> bool:
    return bool(MANY <= parameter.size < 2**31 and jax.threefry_partitionable.value)


def is_plain(keys: jax.Array, site: Any) -> bool:
    """Whether a sampler draws something, on one device and with JAX's default keys."""
    return 0 not in site.results[0].shape and not site.may_be_split and is_threefry(keys)
