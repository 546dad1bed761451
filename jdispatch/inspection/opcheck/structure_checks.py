"""Checks `vmap` against a loop, and that each declared trait is true."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import KernelNotFoundError
from jdispatch.inspection.comparison import on_host, typical
from jdispatch.inspection.opcheck.subject import (
    KERNEL_ERRORS,
    SEED,
    Check,
    Failed,
    Skipped,
    Subject,
    like,
    replaced,
)
from jdispatch.primitive.avals import is_inexact
from jdispatch.primitive.batch_axes import BatchAxes
from jdispatch.registry.table import Rule
from jdispatch.registry.traits import Batched, Linear, SameOperandsAndResultType, Trait

_FACTORS = (1.0, 0.75, 0.625)
"""Scaling by these keeps signs, order and bounds, so most arguments stay valid."""


def check_vmap(subject: Subject, batch: BatchAxes | None) -> None:
    operands = subject.operands()
    if not operands:
        raise Skipped("it has no array argument")
    variants = [_variant(operands, factor) for factor in _FACTORS]
    patterns = {"every argument": list(range(len(operands)))}
    if batch:
        patterns["the batch operands"] = [i for i, r in enumerate(batch.ranks) if r is not None]
    if Rule.VMAP in subject.table.rules or subject.table.definition.composite:
        patterns.update(subject.groups())
    patterns = {name: list(mapped) for mapped, name in _firsts(patterns).items()}
    try:
        loops = {
            name: [
                subject.compiled(*replaced(operands, mapped, [variant[i] for i in mapped]))
                for variant in variants
            ]
            for name, mapped in patterns.items()
        }
    except KERNEL_ERRORS as error:
        raise Skipped(f"it refuses scaled arguments: {error}".partition("\n")[0]) from None

    @jax.jit
    def vmapped(operands: Sequence[Any], variants: Sequence[Sequence[Any]]) -> dict[str, Any]:
        stacked = [jnp.stack(column) for column in zip(*variants)]
        found = {}
        for name, mapped in patterns.items():
            axes = [0 if index in mapped else None for index in range(len(operands))]
            given = replaced(operands, mapped, [stacked[index] for index in mapped])
            results = jax.vmap(subject.run, axes)(*given)
            found[name] = [[x[element] for x in results] for element in range(len(variants))]
        return found

    for name, elements in vmapped(operands, variants).items():
        for index, pair in enumerate(zip(elements, loops[name])):
            subject.require_same(f"mapped over {name}, for element {index}", *pair)


def _firsts(patterns: dict[str, list[int]]) -> dict[tuple[int, ...], str]:
    return {tuple(mapped): name for name, mapped in reversed(patterns.items())}


def _variant(operands: Sequence[jax.Array], factor: float) -> list[jax.Array]:
    """Other operands that are likely valid. Integers may be indices, so they change last."""
    has_floats = any(is_inexact(x) and x.shape for x in operands)

    def varied(x: jax.Array) -> jax.Array:
        if is_inexact(x):
            return like(x, np.asarray(on_host(x) * factor))
        if has_floats or factor == 1 or not x.shape:
            return x
        if jnp.issubdtype(x.dtype, jnp.integer):
            return like(x, np.sign(on_host(x)) * np.ceil(np.abs(on_host(x) * factor)))
        return like(x, ~on_host(x)) if x.dtype == bool else x

    return list(map(varied, operands))


def trait_checks(subject: Subject, batch: BatchAxes | None) -> Iterator[Check]:
    for trait in subject.table.definition.traits:
        yield f"trait {trait}", functools.partial(_check_trait, subject, trait, batch)


def _check_trait(subject: Subject, trait: Trait, batch: BatchAxes | None) -> None:
    has_own = type(trait).check is not Trait.check
    if has_own:
        trait.check(subject.function, *subject.spelled(subject.operands()))
    if isinstance(trait, Batched):
        _check_batched(subject, batch)
    elif isinstance(trait, Linear):
        _check_linear(subject, trait)
    elif isinstance(trait, SameOperandsAndResultType):
        subject.compiled(*subject.operands())  # Every trace verifies it.
    elif not has_own:
        raise Skipped("it has no `check` method")


def _check_batched(subject: Subject, batch: BatchAxes | None) -> None:
    if batch is None or math.prod(batch.shape) < 2:
        raise Skipped("it takes a batch of at least two elements to see")

    def alone(operands: Sequence[Any], element: Any) -> list[Any]:
        position = jnp.unravel_index(element, batch.shape)
        parts = []
        for index, x in enumerate(operands):
            for axis, spanned in enumerate(batch.spans(index, x.shape)):
                if spanned is not None:
                    x = jax.lax.dynamic_slice_in_dim(x, position[spanned], 1, axis)
            parts.append(x)
        return subject.run(*parts)

    @jax.jit
    def one_by_one(operands: Sequence[Any]) -> list[Any]:
        rows = jax.lax.map(functools.partial(alone, operands), np.arange(math.prod(batch.shape)))
        return [
            x.sum(0, dtype=x.dtype)
            if index in batch.summed
            else x.reshape(*batch.shape, *x.shape[1 + len(batch.shape) :])
            for index, x in enumerate(rows)
        ]

    try:
        apart = one_by_one(subject.operands())
    except KernelNotFoundError:
        raise Skipped("no kernel takes a single element of the batch") from None
    subject.require_same("with each element of the batch on its own", apart, subject.expected)


def _check_linear(subject: Subject, trait: Linear) -> None:
    """Both `x + y` and `x * y` pass: affine in each operand, and zero where all are."""
    operands, arguments = subject.operands(), subject.table.schema.arguments
    covered = [
        index
        for index, owner in enumerate(subject.arguments.owners())
        if owner < len(arguments) and trait.covers(arguments[owner]) and is_inexact(operands[index])
    ]
    if not covered:
        raise Skipped("it has no floating-point tensor here")
    rtol = subject.tolerance.relative(subject.expected)
    names = {index: name for name, group in subject.groups().items() for index in group}
    rng = np.random.default_rng(SEED)

    def at(indices: Sequence[int], values: Sequence[np.ndarray]) -> list[np.ndarray]:
        new = [like(operands[index], np.asarray(x)) for index, x in zip(indices, values)]
        results = subject.compiled(*replaced(operands, indices, new))
        return [on_host(x) for x in results if is_inexact(x)]

    for index in covered:
        x = on_host(operands[index])
        y = 2 * (typical(x) or 1) * rng.standard_normal(x.shape)
        for first, second, middle in zip(*(at([index], [z]) for z in (x, y, (x + y) / 2))):
            with np.errstate(invalid="ignore"):
                allowed = 2 * rtol * (np.abs(first) + np.abs(second) + typical(second))
                gap = np.abs(middle - (first + second) / 2)
            if (~(gap <= allowed + (subject.tolerance.atol or 0)) & np.isfinite(first)).any():
                raise Failed(f"in {names[index]}, f((x + y) / 2) is not (f(x) + f(y)) / 2")
    at_zero = at(covered, [np.zeros(operands[index].shape) for index in covered])
    if any((np.abs(x) > (subject.tolerance.atol or 0)).any() for x in at_zero):
        raise Failed("the result is not zero where its linear arguments are")
