"""Checks what a NumPy kernel returns, and copies it to XLA's buffers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.foreign.host import Slot
from jdispatch.registry import carried
from jdispatch.schema import NUMBERS, PADDING_ADVICE, describe


class Mistake(Exception):
    """The kernel broke its side of the bargain."""


def match(value: Any, expected: Any, found: dict[int, Any]) -> None:
    """Finds what was returned for each slot. Lists and tuples stand for each other."""
    if isinstance(expected, Slot):
        found[expected.index] = value
        return
    if carried.is_carried(expected):
        cls, token, _ = carried.parts(expected)
        if not isinstance(value, cls):
            raise Mistake(f"returned {_type_of(value)}, but must return a `{cls.__name__}`")
        found[token.index] = value
        return
    if isinstance(expected, list | tuple) and isinstance(value, list | tuple):
        values, slots, fits = value, expected, len(value) == len(expected)
    else:
        structure: Any
        values, structure = jax.tree.flatten(value, lambda node: node is not value)
        slots, wanted = jax.tree.flatten(expected, lambda node: node is not expected)
        fits = structure == wanted
    if not fits:
        shown = jax.tree.map(lambda slot: ..., expected)
        raise Mistake(
            f"returned {jax.tree.structure(value)}, but its results are {jax.tree.structure(shown)}"
        )
    for item, slot in zip(values, slots):
        match(item, slot, found)


def deliver(value: Any, output: np.ndarray, index: int) -> None:
    if type(value) in NUMBERS and not output.ndim:
        fits = np.result_type(output.dtype, value) == output.dtype
    else:
        fits = hasattr(value, "dtype") and value.shape == output.shape
        fits = fits and (value.dtype == output.dtype or _narrows(value.dtype, output.dtype))
    if not fits:
        text = (
            f"returned {_type_of(value)} for result {index}, which is declared {describe(output)}"
        )
        if value is None:
            text += "; return it, or take a parameter `out` and fill that"
        elif getattr(value, "shape", None) == output.shape:
            text += "; convert it with `.astype`"
        elif getattr(value, "ndim", None) == output.ndim:
            text += f".\n{PADDING_ADVICE}"
        raise Mistake(text)
    if output.dtype.kind in "iu" and getattr(value, "itemsize", 0) > output.itemsize:
        output[...] = wide = np.asarray(value)
        if (lost := wide[output != wide]).size:
            raise Mistake(f"returned {lost[0]} in result {index}, which {output.dtype} can't hold")
    else:
        output[...] = value


@functools.cache
def _narrows(found: np.dtype, declared: np.dtype) -> bool:
    """NumPy and SciPy compute in 64 bits at the least excuse, so narrowing that is no mistake."""
    kinds = jnp.floating, jnp.complexfloating, np.integer
    is_alike = any(jnp.issubdtype(found, k) and jnp.issubdtype(declared, k) for k in kinds)
    return is_alike and found.itemsize > declared.itemsize


def _type_of(value: Any) -> str:
    if not hasattr(value, "dtype"):
        return "None" if value is None else f"a `{type(value).__name__}`"
    return describe(value)


def check_filled(returned: Any, outputs: list[Any]) -> None:
    for value in jax.tree.leaves(returned):
        is_output = (value is out or np.may_share_memory(value, out) for out in outputs)
        if np.size(value) and not any(is_output):
            raise Mistake("takes `out` but returned another array: fill `out`, or don't take it")
