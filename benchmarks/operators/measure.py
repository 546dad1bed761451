"""Checks a case's forms against each other, then races them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from ..harness import Rival, awaited, check_close, race, seconds_a_call
from .case import Case, Form, arrays_of
from .torch_process import Rivals

MODES = ("forward", "gradient", "fused")
_LIBRARIES = {"torch": "PyTorch", "numpy": "NumPy"}


@dataclasses.dataclass(frozen=True)
class Timing:
    """One race: some fields of its case, and the seconds that a call takes in each form."""

    operator: str
    size: str
    shape: str
    data: str
    target: float
    is_accelerated: bool
    mode: str
    forms: dict[str, float]

    def _over(self, *peers: str) -> float | None:
        times = [time for name, time in self.forms.items() if name.startswith(peers)]
        return min(times) / self.forms["ours"] if times else None

    @property
    def over_stock(self) -> float | None:
        return self._over("jax")

    @property
    def over_peers(self) -> float | None:
        return self._over("jax", *_LIBRARIES)

    @property
    def over_library(self) -> tuple[float, str] | None:
        """The ratio to the fastest library other than JAX, and its name."""
        ratios = [(self._over(peer), name) for peer, name in _LIBRARIES.items()]
        return min(((ratio, name) for ratio, name in ratios if ratio), default=None)

    @property
    def is_headline(self) -> bool:
        """Whether every peer takes part. The other races only guard against losing to stock JAX."""
        return _is_headline(self, self.mode)


def _is_headline(case: Case | Timing, mode: str) -> bool:
    return case.data == "random" and case.size != "tiny" and mode != "fused"


def modes_of(case: Case) -> Iterator[str]:
    if case.stock or _is_headline(case, "forward"):
        yield "forward"
    if case.data == "random" and case.size != "tiny":
        if case.gradient:
            yield "gradient"
        if case.stock and case.size == "medium":
            yield "fused"


def measure(case: Case, mode: str, torch_rivals: Rivals, *, autotune: bool) -> Timing:
    arrays, cotangent = arrays_of(case), None
    operands = jax.device_put(arrays)
    if mode == "gradient":
        result = jax.tree.leaves(jax.eval_shape(case.ours, *operands))[0]
        cotangent = np.random.default_rng(1).standard_normal(result.shape, result.dtype)
        operands.append(jax.device_put(cotangent))

    def in_mode(form: Form) -> Form:
        if mode == "gradient":
            return functools.partial(_with_gradient, form, case.gradient)
        return functools.partial(_between_neighbours, form) if mode == "fused" else form

    def jitted(form: Form) -> Rival:
        return awaited(functools.partial(jax.jit(form), *operands))

    ours = in_mode(case.ours)
    if case.is_accelerated and mode == "fused":  # A user accelerates the neighbours too.
        ours = jd.accelerate(in_mode(case.stock["plain"]))
    if autotune:
        jd.autotune(ours, *operands)
    rivals = {"ours": jitted(ours)}
    rivals |= {f"jax {name}": jitted(in_mode(form)) for name, form in case.stock.items()}
    if _is_headline(case, mode):
        rivals |= torch_rivals(case, cotangent)
        rivals |= _numpy_rivals(case, arrays) if mode == "forward" else {}
    _check(case, rivals, case.reference and jitted(in_mode(case.reference)))

    # Calls of microseconds are disturbed more often, so they get more and shorter turns.
    rounds, turn = (7, 0.003) if case.size in ("tiny", "small") else (5, 0.01)
    seconds = race(rivals, rounds, turn, pause=0.001, is_warm=True, least_rounds=1)
    described = case.operator, case.size, case.shape, case.data, case.target, case.is_accelerated
    return Timing(*described, mode, seconds)


def _with_gradient(form: Form, positions: Sequence[int], *arrays: jax.Array) -> Any:
    *arguments, cotangent = arrays

    def first_result(*varied: jax.Array) -> jax.Array:
        replaced = dict(enumerate(arguments)) | dict(zip(positions, varied))
        return jax.tree.leaves(form(*replaced.values()))[0]

    result, pull_back = jax.vjp(first_result, *(arguments[i] for i in positions))
    return result, pull_back(cotangent)


def _between_neighbours(form: Form, first: jax.Array, *others: jax.Array) -> Any:
    """Surrounds `form` with elementwise work, which XLA can fuse with its own code alone."""

    def neighbour(x: jax.Array) -> jax.Array:
        return x * 0.5 + 0.25 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)

    return jax.tree.map(neighbour, form(neighbour(first), *others))


def _numpy_rivals(case: Case, arrays: Sequence[np.ndarray]) -> dict[str, Rival]:
    arguments = case.to_numpy(*arrays) if case.to_numpy else arrays
    calls = {f"numpy {name}": functools.partial(f, *arguments) for name, f in case.numpy.items()}
    return {n: Rival(call, functools.partial(seconds_a_call, call)) for n, call in calls.items()}


def _check(case: Case, rivals: dict[str, Callable[[], Any]], reference: Any) -> None:
    results = {n: list(map(np.asarray, jax.tree.leaves(rival()))) for n, rival in rivals.items()}
    expected = jax.tree.leaves(
        reference() if reference else results[f"jax {next(iter(case.stock))}"]
    )
    for name, actual in results.items():
        wanted = expected
        if name.startswith(tuple(_LIBRARIES)):
            wanted = [e[: len(a)] if a.ndim == 1 else e for a, e in zip(actual, expected)]
            if case.compared:
                actual, wanted = case.compared(actual), case.compared(wanted)
        try:
            check_close(actual, wanted, case.tolerance)
        except AssertionError as error:
            error.add_note(f"`{name}` gives another result for {case.operator}, {case.shape}")
            raise
