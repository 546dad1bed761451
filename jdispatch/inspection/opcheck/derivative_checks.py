"""Checks forward and reverse mode against finite differences and against each other."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import DerivativeError, DispatchError
from jdispatch.inspection.comparison import on_host, typical
from jdispatch.inspection.opcheck.finite_differences import rms, slope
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
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.primitive.tracing import equations
from jdispatch.registry.table import Rule

_LEAST_RTOL = 2e-3
_RESOLVED = 0.02
"""Finite differences that are less certain than this decide nothing."""
_COTANGENTS = 8


@dataclasses.dataclass(frozen=True)
class _Probe:
    """A direction in one operand, and the derivative of all floating-point results along it."""

    argument: str
    operand: int
    direction: np.ndarray
    slope: np.ndarray
    allowed: np.ndarray
    """How far from `slope` each element may be."""
    is_resolved: np.ndarray


def derivative_checks(subject: Subject) -> Iterator[Check]:
    derivatives = Derivatives(subject)
    yield "reverse mode against finite differences", derivatives.check_reverse
    yield "forward mode against finite differences", derivatives.check_forward
    yield "forward against reverse mode", derivatives.check_both
    if subject.table.definition.composite and _may_save_intermediates(subject):
        gradient = _Gradient(
            **{f.name: getattr(subject, f.name) for f in dataclasses.fields(subject)}
        )
        yield "second derivatives against finite differences", Derivatives(gradient).check_second


def _may_save_intermediates(subject: Subject) -> bool:
    """Whether it calls an operator that has a rule and several floating-point results.

    A rule that is wrong about a result that only it reads still gives right first derivatives.
    """
    return any(
        isinstance(eqn.primitive, OperatorPrimitive)
        and {Rule.JVP, Rule.VJP} & eqn.primitive.entry.read().rules.keys()
        and len(_inexact([var.aval for var in eqn.outvars])) > 1
        for eqn in equations(jax.make_jaxpr(subject.run)(*subject.originals))
    )


class _Gradient(Subject):
    """The gradient of a fixed, random combination of the operator's results."""

    def run(self, *operands: Any) -> list[Any]:
        outputs, pull = jax.vjp(lambda *xs: _inexact(Subject.run(self, *xs)), *operands)
        rng = np.random.default_rng(SEED)
        return _inexact(pull([jnp.asarray(rng.uniform(0.5, 1, x.shape), x.dtype) for x in outputs]))


class Derivatives:
    """Each mode is one program, which differentiates by each argument apart."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._push, self._pull = jax.jit(self._forward), jax.jit(self._reverse)
        self._rng = np.random.default_rng(SEED)
        inexact = {index for index, x in enumerate(subject.originals) if is_inexact(x)}
        self._moving = {
            name: moving
            for name, group in subject.groups().items()
            if (moving := [index for index in group if index in inexact])
        }

    def check_reverse(self) -> None:
        self._require(self._pull)
        self._each_probe(self._reverse_agrees)

    def check_second(self) -> None:
        """For a subject that is a gradient, which may not exist at all."""
        try:
            jax.eval_shape(self._subject.run, *self._subject.originals)
        except (TypeError, ValueError, NotImplementedError):
            raise Skipped("it has no reverse mode") from None
        self.check_reverse()

    def check_forward(self) -> None:
        self._require(self._push)
        self._each_probe(self._forward_agrees)

    def check_both(self) -> None:
        try:
            self._require(self._push)
            self._require(self._pull)
        except (Failed, DispatchError):
            raise Skipped("one of the modes failed") from None
        rtol = self._subject.tolerance.relative(self._outputs)
        for probe in self._probes:
            tangent = self._tangent(probe)
            cotangent, terms = self._pulled(probe, self._random(tangent) * np.isfinite(tangent))
            with np.errstate(invalid="ignore"):
                pushed = (cotangent * tangent)[cotangent != 0].real
                gap = abs(pushed.sum() - terms.sum())
            if gap > 4 * rtol * (_norm(pushed) + _norm(terms)) + _norm(self._rounding(probe)):
                raise Failed(
                    f"by {probe.argument}, in a random direction, forward mode gives "
                    f"{pushed.sum():.6g} and reverse mode {terms.sum():.6g}"
                )

    def _forward(self, point: Sequence[Any], _: Any, tangents: Sequence[Any]) -> dict[str, Any]:
        return {
            name: jax.jvp(*self._of(moving, point), [tangents[index] for index in moving])[1]
            for name, moving in self._moving.items()
        }

    def _reverse(self, point: Sequence[Any], cotangents: Sequence[Any], _: Any) -> dict[int, Any]:
        gradients: dict[int, Any] = {}
        for moving in self._moving.values():
            fn, inputs = self._of(moving, point)
            gradients.update(zip(moving, jax.vjp(fn, *inputs)[1](list(cotangents))))
        return gradients

    def _of(self, moving: Sequence[int], point: Sequence[Any]) -> tuple[Any, list[Any]]:
        def fn(*values: Any) -> list[Any]:
            return _inexact(self._subject.run(*replaced(point, moving, values)))

        return fn, [point[index] for index in moving]

    def _require(self, mode: Any) -> None:
        """Skips the check if the operator offers no derivative in this mode."""
        if not self._moving or not self._outputs:
            raise Skipped("it has no floating-point arguments and results")
        try:
            mode.lower(self._point, self._outputs, self._point)
        except (TypeError, ValueError, NotImplementedError) as error:
            has_rule = self._subject.table.has_derivative_rule
            is_absent = type(error) is DerivativeError  # And not left out of a rule.
            if is_absent or not (has_rule or isinstance(error, DispatchError)):
                raise Skipped(str(error).partition("\n")[0]) from None
            raise Failed(f"{type(error).__name__}: {error}") from error

    def _each_probe(self, agrees: Callable[[_Probe], bool]) -> None:
        decided = {p.argument for p in self._probes if agrees(p) and p.is_resolved.any()}
        if undecided := sorted({probe.argument for probe in self._probes} - decided):
            raise Skipped(
                f"finite differences by {', '.join(undecided)} can't decide: the operator has a "
                "kink or a NaN at these arguments, or too few digits"
            )

    def _forward_agrees(self, probe: _Probe) -> bool:
        tangent = self._tangent(probe)
        wrong = ~(np.abs(tangent - probe.slope) <= probe.allowed)
        wrong &= probe.is_resolved
        # A bound that is itself estimated fails for the odd one among very many elements.
        if wrong.sum() > wrong.size // 1000:
            index = np.argmax(wrong)
            raise Failed(
                f"by {probe.argument}, in a random direction, it gives {tangent[index]:.6g} and "
                f"finite differences {probe.slope[index]:.6g} ({wrong.sum()} of {wrong.size} "
                "elements differ)"
            )
        return True

    def _reverse_agrees(self, probe: _Probe) -> bool:
        """Weighs each result by its certainty, so that one at a kink counts for nothing."""
        usable = probe.is_resolved & (probe.allowed > 0)
        allowed = np.where(usable, probe.allowed, 0)
        weights = np.minimum(1, typical(allowed) / np.where(usable, allowed, np.inf))
        if not weights.any():
            weights = probe.is_resolved.astype(float)
        rtol = self._subject.tolerance.relative(self._outputs)
        pairs, slack = [], 0.0
        for _ in range(_COTANGENTS):
            cotangent, terms = self._pulled(probe, weights * self._random(probe.slope))
            if not np.isfinite(terms).all():
                if probe.is_resolved.all():
                    raise Failed(f"the gradient by {probe.argument} is not finite")
                return False
            pairs.append((terms.sum(), (cotangent * probe.slope).real.sum()))
            slack += (_norm(cotangent * allowed) + rtol * _norm(terms)) ** 2
        gaps = np.array([ours - theirs for ours, theirs in pairs])
        if _norm(gaps) > np.sqrt(slack):
            ours, theirs = pairs[np.argmax(np.abs(gaps))]
            raise Failed(
                f"by {probe.argument}, in a random direction, it gives {ours:.6g} and finite "
                f"differences {theirs:.6g}"
            )
        return True

    def _tangent(self, probe: _Probe) -> np.ndarray:
        tangents = [
            like(x, probe.direction if index == probe.operand else np.zeros(x.shape))
            if is_inexact(x)
            else x
            for index, x in enumerate(self._point)
        ]
        return _joined(self._push(self._point, self._outputs, tangents)[probe.argument])

    def _pulled(self, probe: _Probe, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cotangent as it was rounded, and the terms of its gradient along the probe."""
        parts = np.split(cotangent, np.cumsum([x.size for x in self._outputs])[:-1])
        cotangents = [
            like(x, (part if x.dtype.kind == "c" else part.real).reshape(x.shape))
            for x, part in zip(self._outputs, parts)
        ]
        gradient = on_host(self._pull(self._point, cotangents, self._point)[probe.operand])
        moved = probe.direction != 0
        return _joined(cotangents), (gradient[moved] * probe.direction[moved]).real

    def _rounding(self, probe: _Probe) -> np.ndarray:
        """What is left of a derivative that is zero by cancellation."""
        results = _joined(self._outputs)
        return _eps(self._outputs, self._point) * np.where(np.isfinite(results), results, 0) * 8

    @functools.cached_property
    def _point(self) -> list[Any]:
        """The operands, with equal elements moved apart: a sort has no derivative at a tie."""
        given = self._subject.operands()
        return self._if_taken([self._untied(x) if is_inexact(x) else x for x in given], given)

    def _untied(self, operand: jax.Array) -> jax.Array:
        x = on_host(operand).ravel()
        is_repeat = np.isfinite(x)
        is_repeat[np.unique(x, return_index=True)[1]] = False
        # Signs and bounds stay as they are.
        toward = np.where(x == 0, typical(x) or 1, 0)[is_repeat]
        x[is_repeat] += (toward - x[is_repeat]) * self._rng.uniform(0, 0.125, toward.size)
        return like(operand, x.reshape(operand.shape))

    def _if_taken(self, operands: list[Any], otherwise: list[Any]) -> list[Any]:
        try:
            jax.block_until_ready(self._subject.compiled(*operands))
        except (DispatchError, *KERNEL_ERRORS):
            return otherwise
        return operands

    @functools.cached_property
    def _outputs(self) -> list[Any]:
        return _inexact(self._subject.compiled(*self._point))

    @functools.cached_property
    def _probes(self) -> list[_Probe]:
        if not sum(x.size for x in self._outputs):
            return []
        return [
            self._probe(name, index, direction)
            for name, moving in self._moving.items()
            for index in moving
            if np.isfinite(on_host(self._point[index])).any()
            for direction in self._directions(self._point[index])
        ]

    def _directions(self, operand: jax.Array) -> Iterator[np.ndarray]:
        """One in proportion to each element, which keeps signs, and one of a single scale."""
        x = on_host(operand)
        is_finite = np.isfinite(x)
        size = typical(x) or 1.0
        for scale in (np.where(is_finite & (x != 0), np.abs(x), size), np.maximum(size, 0.25)):
            # With few digits in it, a step is taken exactly.
            steps = np.round(64 * self._random(x)) / 64 * 2 ** np.floor(np.log2(scale))
            yield on_host(np.asarray(steps * is_finite).astype(operand.dtype))

    def _probe(self, name: str, index: int, direction: np.ndarray) -> _Probe:
        subject, point = self._subject, self._precise_point
        start = on_host(point[index])

        def along(step: float) -> np.ndarray:
            moved = like(point[index], np.asarray(start + step * direction))
            try:
                return _joined(_inexact(subject.compiled(*replaced(point, [index], [moved]))))
            except KERNEL_ERRORS:  # The step left the domain of a host kernel.
                return np.full(sum(x.size for x in self._outputs), np.nan)

        found = slope(along, _eps(_inexact(subject.compiled(*point)), point))
        rtol = max(_LEAST_RTOL, subject.tolerance.relative(self._outputs))
        parts = np.split(np.abs(found.value), np.cumsum([x.size for x in self._outputs])[:-1])
        size = np.concatenate([np.maximum(part, typical(part)) for part in parts])
        allowed = found.error + rtol * size + (subject.tolerance.atol or 0)
        allowed += 2 * _eps(self._outputs, self._point) * found.scale
        is_resolved = found.is_flat | (found.error <= _RESOLVED * size)
        return _Probe(name, index, direction, found.value, allowed, is_resolved)

    @functools.cached_property
    def _precise_point(self) -> list[Any]:
        """The operands in at least float32, if the operator takes them so."""
        wide = [
            x.astype(np.float32) if is_inexact(x) and x.dtype.itemsize < 4 else x
            for x in self._point
        ]
        return self._if_taken(wide, self._point)

    def _random(self, model: np.ndarray) -> np.ndarray:
        """Numbers of either sign and of a magnitude near 1, complex if `model` is."""
        real, imaginary = (
            self._rng.uniform(0.5, 1, model.shape) * self._rng.choice([-1, 1], model.shape)
            for _ in range(2)
        )
        return real + 1j * imaginary if model.dtype.kind == "c" else real


def _inexact(arrays: Sequence[Any]) -> list[Any]:
    return [x for x in arrays if is_inexact(x)]


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([on_host(x).ravel() for x in arrays])


def _norm(values: np.ndarray) -> float:
    return rms(values) * np.sqrt(values.size)


def _eps(results: Sequence[Any], operands: Sequence[Any]) -> np.ndarray:
    """For each element of the results, the coarser of its precision and the operands'."""
    coarsest = max(float(jnp.finfo(x.dtype).eps) for x in _inexact(operands))
    return np.concatenate(
        [np.full(x.size, max(coarsest, float(jnp.finfo(x.dtype).eps))) for x in results]
    )
