"""Compiles random bits together with the elementwise equations that read them.

`uniform`, `normal` and dropout then are one kernel each, and their bits never become an array.
Only equations that the compiler rounds just as XLA does are taken in, so no number changes.
"""

import heapq
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jdispatch.compiler import native, survey
from jdispatch.compiler.front.lowering import compiling
from jdispatch.foreign.numba.installation import xla_log_formula
from jdispatch.primitive import avals
from jdispatch.primitive.call import OperatorPrimitive
from jdispatch.registry import routes
from jdispatch.rewriting import routing
from jdispatch.rewriting.graph import Site, Value

# Fewer numbers do not repay compiling a kernel for their shape.
_LEAST = 4096
_EXACT = frozenset({
    "abs", "and", "bitcast_convert_type", "convert_element_type", "eq", "ge", "gt", "le", "lt",
    "max", "min", "ne", "neg", "not", "or", "select_n", "shift_left", "shift_right_logical", "xor",
})  # fmt: skip
_FAMILIES = {"add": "sum", "sub": "sum", "mul": "product"}
"""XLA may regroup two steps of one family, and rounds a product and the sum after it only once."""
_WITH_LOGARITHMS = frozenset({"erf_inv", "log", "log1p"})
_WHOLE_ARRAYS = frozenset({"conv_general_dilated", "dot_general", "sort"})


def add_draws(plan: routing.Plan) -> None:
    """Adds to `plan` a compiled kernel for each large draw that a shipped operator would make."""
    target = plan.graph.scope.target
    if target.platform != "cpu" or target.auto_partitioned or target.tuning or compiling.value:
        return
    if jax.config.values["jax_disable_most_optimizations"]:  # XLA then rounds in another way.
        return
    for site in plan.graph.sites:
        if site.primitive == "random_bits" and _is_wanted(plan, site):
            draw = _Draw(plan, site)
            if draw.results and site.results[0] not in draw.results:
                replacement = plan.trace(site, draw.call, "the kernel for random numbers")
                assert replacement is not None
                plan.offer(replacement, by=f"compiled code, with {len(draw.inside) - 1} readers")


def _is_wanted(plan: routing.Plan, site: Site) -> bool:
    """The route knows which keys and options are the default ones, and heeds pins and tuning."""
    shape = site.results[0].shape
    if site in plan.spent or survey.of(site.eqn).obstacle or math.prod(shape) < _LEAST:
        return False
    route = next(iter(routes.read(site.primitive)), None)
    if native.obstacle() or not (route and routes.is_shipped(route.origin)):
        return False
    replacement = routing.routed(plan, site, route)
    return replacement is not None and routing.verdict([replacement], plan.graph.scope, False)[0]


def _family(site: Site) -> str | None:
    if site.results[0].dtype.kind != "f":
        return None
    # XLA turns a product with a mask into a selection.
    is_mask = site.primitive == "convert_element_type" and site.operands[0].dtype == bool
    return "product" if is_mask else _FAMILIES.get(site.primitive)


def _changes_nothing(site: Site) -> bool:
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(site.primitive)
    return site.primitive == "neg" or (neutral is not None and site.operands[1].number == neutral)


class _Draw:
    def __init__(self, plan: routing.Plan, bits: Site) -> None:
        self._plan, self._bits, self._shape = plan, bits, bits.results[0].shape
        self.inside: dict[Site, list[Site]] = {}
        """The equations that depend on the bits, each with those that make its other operands."""
        left_out: set[Site] = set()
        self._grow(left_out)
        while unwanted := set(filter(self._is_better_left, self.inside)):
            left_out |= unwanted
            self._grow(left_out)
        values = (site.results[0] for site in self.inside)
        self.results = [value for value in values if value.escapes or self._outside(value)]

    def _grow(self, left_out: set[Site]) -> None:
        self.inside = {self._bits: []}
        sites, pending = self._plan.graph.sites, [x.index for x in self._bits.results[0].readers]
        while pending:
            site = sites[heapq.heappop(pending)]
            if site in self.inside or site in left_out or not self._can_join(site):
                continue
            others = [x for x in site.operands if x.producer not in self.inside]
            found = [self._makers(x, site.primitive == "select_n") for x in others]
            if None not in found:
                self.inside[site] = [maker for makers in found for maker in makers or ()]
                for reader in site.results[0].readers:
                    heapq.heappush(pending, reader.index)

    def _can_join(self, site: Site) -> bool:
        name, result = site.primitive, site.results[0]
        if not self._is_plain(site) or result.shape != self._shape:
            return False
        if name in _WITH_LOGARITHMS:
            return result.dtype == "float32" and xla_log_formula() is not None
        if name not in _FAMILIES or not _family(site):
            return name in _EXACT or name in _FAMILIES
        before = [self._last_step(x) for x in site.operands if x.producer in self.inside]
        return len(before) == 1 and (_changes_nothing(site) or before[0] != _family(site))

    def _last_step(self, value: Value) -> str | None:
        """The family of the equation that last rounded `value`."""
        site = value.producer
        if site is None or site is self._bits or site not in self.inside:
            return None
        return self._last_step(site.operands[0]) if _changes_nothing(site) else _family(site)

    def _is_plain(self, site: Site) -> bool:
        types = (value.atom.aval for value in (*site.operands, *site.results))
        is_free = site not in self._plan.spent and site.params.get("accuracy") is None
        return (
            is_free and not survey.of(site.eqn).obstacle and not any(map(avals.is_sharded, types))
        )

    def _makers(self, value: Value, is_selected: bool) -> list[Site] | None:
        """The equations to take in for an operand, or `None` if it can't be had for nothing."""
        site, size = value.producer, math.prod(value.shape)
        if value.number is not None:
            return []
        if size != 1 and value.shape != self._shape:
            return None
        is_stored = site and site.index < self._bits.index and (size == 1 or not self._fuses(site))
        if site is None or is_stored:
            return []
        if site.primitive == "broadcast_in_dim":
            is_cheap = math.prod(site.operands[0].shape) == 1
        elif size == 1:
            is_cheap = site.primitive in ("convert_element_type", "sub")
        else:
            is_scaled = site.primitive in ("div", "mul") and site.operands[1].number is not None
            is_cheap = is_selected and is_scaled
        if not is_cheap or not self._is_plain(site):
            return None
        found = [self._makers(x, False) for x in site.operands]
        return None if None in found else [site, *(x for makers in found for x in makers or ())]

    def _fuses(self, site: Site) -> bool:
        """Whether XLA might run it in one loop with its neighbours."""
        is_call = isinstance(site.eqn.primitive, OperatorPrimitive) or site in self._plan.spent
        has_code = any(True for _ in jaxprs_in_params(site.params))
        return not (is_call or has_code or site.primitive in _WHOLE_ARRAYS)

    def _outside(self, value: Value) -> list[Site]:
        return [reader for reader in value.readers if reader not in self.inside]

    def _goes_on(self, value: Value) -> bool:
        """Whether XLA has a loop of its own over `value`."""
        return any(
            self._goes_on(site.results[0]) if site.primitive == "reshape" else self._fuses(site)
            for site in self._outside(value)
        )

    def _is_better_left(self, site: Site) -> bool:
        """XLA's loop may round it with the next step, or can read a whole array just as well."""
        if site is self._bits or not self._goes_on(site.results[0]):
            return False
        others = (x for x in site.operands if x.producer not in self.inside and x.number is None)
        reads_an_array = site.primitive == "select_n" and any(x.shape for x in others)
        # LLVM moves a factor into the selection that ends `erf_inv`, away from the next sum.
        rounds = site.primitive == "erf_inv" or _family(site) or self._last_step(site.results[0])
        return bool(reads_an_array or rounds)

    def call(self, *_: Any) -> dict[Value, Any]:
        """On one flat row for each key, so that vectors are full whatever the shape."""
        made = {*self.inside, *(site for makers in self.inside.values() for site in makers)}
        sites = sorted(made, key=lambda site: site.index)
        operands = dict.fromkeys(x for site in sites for x in site.operands)
        inputs = [x for x in operands if x.producer not in made and x.number is None]

        keys = self._bits.operands[0]
        shape = (*keys.shape, math.prod(self._shape[keys.ndim :]))

        def flat(value: Value) -> tuple[int, ...]:
            return keys.shape if value is keys else shape if math.prod(value.shape) > 1 else ()

        def run(*arrays: Any) -> list[Any]:
            known = {x: np.array(x.number, x.dtype) for x in operands if x.number is not None}
            known.update(zip(inputs, arrays))
            for site in sites:
                bind, [result] = site.eqn.primitive.bind, site.results
                if site is self._bits:
                    found = bind(known[keys], **{**site.params, "shape": shape[-1:]})
                else:
                    spread = [jnp.broadcast_to(known[x], flat(result)) for x in site.operands]
                    is_spread = site.primitive == "broadcast_in_dim"
                    found = spread if is_spread else bind(*spread, **site.params)
                [known[result]] = found if isinstance(found, list | tuple) else [found]
            return [known[value] for value in self.results]

        arrays = [value.array.reshape(flat(value)) for value in inputs]
        with jax.enable_x64():
            compiled = native.Native.of(jax.make_jaxpr(run)(*arrays), "compiled_random_bits")
        return {x: array.reshape(x.shape) for x, array in zip(self.results, compiled(*arrays))}
