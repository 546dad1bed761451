"""A jaxpr as a call of one native function."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jdispatch.compiler import shards
from jdispatch.compiler.analysis import costs, tiling
from jdispatch.compiler.front import complexes, lowering, reading, simplifying
from jdispatch.compiler.graph import Unsupported
from jdispatch.foreign.numba import installation
from jdispatch.foreign.numba.installation import xla_log_formula
from jdispatch.primitive import avals
from jdispatch.primitive.custom_call import CustomCall
from jdispatch.primitive.sharding import partition
from jdispatch.schema import is_key


def obstacle() -> str | None:
    """Why nothing can be compiled in this process, if that is so."""
    disabled = "`NUMBA_DISABLE_JIT` is set" if installation.is_disabled() else None
    return installation.llvm_problem() or disabled


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Native:
    """A jaxpr that the compiler can take. Its machine code is made when a call is lowered."""

    jaxpr: ClosedJaxpr
    label: str
    """What a profile, or the notice about a slow compilation, calls it."""
    module: Any
    plan: tiling.Plan
    width: int

    @classmethod
    def of(cls, jaxpr: ClosedJaxpr, label: str, is_spread: bool = False) -> "Native":
        """Raises `Unsupported` if the compiler can't take `jaxpr`.

        If it `is_spread` over devices, the plan serves to find the batch axes.
        """
        from jdispatch.foreign.llvm import cpu

        if jaxpr.effects:
            raise Unsupported("it has effects, or uses a named axis")
        if not all(
            isinstance(n, int) for x in (*jaxpr.in_avals, *jaxpr.out_avals) for n in x.shape
        ):
            raise Unsupported("its shapes are symbolic")
        module, width = lowering.lower(jaxpr), cpu.vector_bytes() // 4
        return cls(jaxpr, label, module, tiling.plan(_read(module), width, is_spread), width)

    def __call__(self, *operands: Any) -> list[Any]:
        return native_p.bind(*operands, native=self)

    def __repr__(self) -> str:
        return self.label

    def inexactness(self) -> str | None:
        """Names a function or a sum of floats that is not rounded as XLA rounds it."""
        for op in self.plan.program.main.walk():
            dtype = op.result.dtype if op.results else None
            if op.name in ("log", "log_plus_one") and dtype == np.float32:
                is_exact = xla_log_formula() is not None
            else:
                is_exact = op.name in ("divide", "sqrt") or op.name not in costs.COSTLY
            if not is_exact or (op.attributes.get("is_sum") and op.result.dtype.kind == "f"):
                return f"its `{op.name}` of {dtype} is not XLA's, bit for bit"
        return None

    def over_devices(self, *operands: Any) -> list[Any]:
        """The call on each device's part of the batch. `shards.obstacle` must have no objection."""
        bits = [_as_bits(operand) for operand in operands]
        batch, results = shards.Batch(self.plan), _result_types(self.plan, self.jaxpr)

        def on_shard(*parts: Any) -> Sequence[Any]:
            program = shards.resized(_read(self.module), [part.shape for part in parts])
            return self._call(tiling.plan(program, self.width), *parts)

        if any(avals.is_sharded(jax.typeof(x)) for x in bits):
            found = partition.over_explicit_axes(on_shard, batch, bits, results)
        else:
            found = partition.over_auto_axes(on_shard, on_shard, batch, bits, results)
        return [
            avals.conform(_from_bits(x, aval), aval) for x, aval in zip(found, self.jaxpr.out_avals)
        ]

    def _call(self, plan: tiling.Plan, *operands: Any) -> Sequence[Any]:
        from jdispatch.foreign.llvm import targets

        def build() -> Any:
            from jdispatch.compiler.codegen import handler

            return handler.build(plan, self.width)

        # The code depends only on the StableHLO and XLA's logarithm, so it can't go stale.
        text = self.module.operation.get_asm(enable_debug_info=False)
        if "stablehlo.log" in text:
            text += str(xla_log_formula())
        key = hashlib.sha256(f"{[x.shape for x in operands]}{text}".encode()).hexdigest()
        target = targets.target("compiled", key, self.label, build, ("compiler/**/*.py",))
        results = _result_types(plan, self.jaxpr)
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in plan.totals)
        totals = [ShapedArray((size,), np.dtype(np.uint8)) for size in sizes]
        types = list(map(avals.struct, (*results, *totals)))
        call = CustomCall(target, types, {}, {}, name=self.label)
        return call(*operands)[: len(results)]


def _read(module: Any) -> Any:
    program = complexes.split(reading.read(module))
    return dataclasses.replace(program, main=simplifying.simplify(program.main))


def _result_types(plan: tiling.Plan, jaxpr: ClosedJaxpr) -> list[Any]:
    program = plan.program
    values = {index: x for (index, _), x in zip(program.result_parts, program.main.results)}
    return [
        ShapedArray(
            plan.shapes[values[index]], values[index].dtype if is_key(aval.dtype) else aval.dtype
        )
        for index, aval in enumerate(jaxpr.out_avals)
    ]


def _as_bits(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x


def _from_bits(x: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(x, dtype=aval.dtype) if is_key(aval.dtype) else x


native_p = Primitive("jdispatch_native")
native_p.multiple_results = True
native_p.def_abstract_eval(lambda *_, native: native.jaxpr.out_avals)


def _lowered(*operands: Any, native: Native) -> list[Any]:
    found = native._call(native.plan, *map(_as_bits, operands))
    return list(map(_from_bits, found, native.jaxpr.out_avals))


def _batch(operands: Sequence[Any], axes: Sequence[Any], native: Native) -> Any:
    """The mapped function is compiled afresh. Its new axis is a batch axis like any other."""
    mapped = jax.vmap(jaxpr_as_fun(native.jaxpr), tuple(axes))
    with contextlib.suppress(Unsupported):
        mapped = Native.of(jax.make_jaxpr(mapped)(*operands), native.label)
    return mapped(*operands), [0] * len(native.jaxpr.out_avals)


mlir.register_lowering(native_p, mlir.lower_fun(_lowered))
batching.primitive_batchers[native_p] = _batch
