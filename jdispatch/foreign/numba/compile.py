"""Compiles the record of a kernel to the machine code of one FFI handler.

Numba types and lowers the function and its helpers. Optimization waits until the handler is around
them, so that it runs once, with the loop over rows in sight.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import intrinsic

from jdispatch.errors import RegistrationError
from jdispatch.foreign.llvm import loader
from jdispatch.foreign.numba import handler, internals, memory
from jdispatch.foreign.numba.fusion import Pipeline
from jdispatch.foreign.numba.internals import ADDRESS, ENVIRONMENT
from jdispatch.foreign.numba.layout import Layout
from jdispatch.foreign.numba.loader import Compiled
from jdispatch.foreign.numba.rebuilding import Rebuilder
from jdispatch.foreign.numba.record import Kind, Node
from jdispatch.foreign.numba.vector_math import interleave_math_loops, link_vector_math

# By what Numba's message says.
_ADVICE = {
    "Module(<module 'jax": "Numba compiles NumPy and `math`, not JAX: write `np.` for `jnp.`.",
    "setitem(readonly": "Its inputs are read-only: write to an output, or to a `.copy()`.",
    "Module(<module 'scipy": "Numba can't compile SciPy: call that from a `jd.numpy_kernel`.",
    "of <class 'function'>": "Mark each function that it calls with `@jd.numba_helper`.",
}
# Helpers and intrinsics by their exact digests, so that kernels share what Numba has compiled.
_shared: dict[str, Any] = {}


def compile_handler(kernel: Node, layout: Layout, label: str) -> Compiled:
    """`label` names the kernel in errors."""
    with internals.global_compiler_lock, _without_collections():
        internals.renew_overloads()
        result = _lowered(kernel, layout, label)
        module = result.library.linked()
        called = {function.name for function in module.functions}
        for part in handler.modules(result.target_context, result.fndesc, layout, called):
            module.link_in(llvm.parse_assembly(str(part)))
        return _machine_code(module, result, label)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Numba makes so many objects that looking for garbage among them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _lowered(kernel: Node, layout: Layout, label: str) -> Any:
    signature = handler.signature(layout)
    try:
        function = _ForNumba().kernel(kernel)
        result = internals.lower(function, signature, kernel.options, _Pipeline)
    except internals.COMPILE_ERRORS as error:
        arguments = ", ".join(map(str, signature))
        has_0d_output = any(view.writable and not view.rank for view in layout.views)
        hint = "\nAn output with no axes is written as `out[()] = value`." * has_0d_output
        hint += "".join(f"\n{advice}" for sign, advice in _ADVICE.items() if sign in str(error))
        raise RegistrationError(
            f"{label} does not compile for ({arguments}).{hint}\n{error}"
        ) from None
    if result.signature.return_type != numba.types.none:
        raise RegistrationError(
            f"{label} returns {result.signature.return_type}, but a Numba kernel returns nothing: "
            "it fills the outputs that follow its arguments"
        )
    return result


class _Library(internals.Library):
    def add_ir_module(self, module: Any) -> None:
        interleave_math_loops(module)
        super().add_ir_module(module)


class _Pipeline(Pipeline):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()


class _ForNumba(Rebuilder):
    """Makes everything anew: an object of the user's holds what Numba made of it earlier."""

    def __init__(self) -> None:
        super().__init__()
        self._new: dict[str, Any] = {}
        self._declared: list[tuple[Any, Node]] = []

    def kernel(self, node: Node) -> Any:
        function = super().kernel(node)
        for dispatcher, helper in self._declared:
            for signature in helper.signatures:
                dispatcher.compile(signature)
            dispatcher.disable_compile()
        _shared.update(self._new)
        return function

    def scope(self, node: Node) -> dict[str, Any]:
        return {"__name__": node.value.__globals__.get("__name__"), "__builtins__": {}}

    def helper(self, node: Node) -> Any:
        key = node.digest()
        if key not in _shared and key not in self._new:
            function = self.empty(node)
            jit = numba.njit(
                no_cpython_wrapper=True,
                no_cfunc_wrapper=True,
                pipeline_class=_Pipeline,
                **node.options,
            )
            self._new[key] = jit(function)
            self.fill(function, node)
            if node.signatures:
                self._declared.append((self._new[key], node))
        return _shared[key] if key in _shared else self._new[key]

    def value(self, node: Node) -> Any:
        if node.kind is Kind.INTRINSIC:
            key = node.digest()
            if key not in _shared:
                _shared[key] = intrinsic(**node.options)(node.value)
            return _shared[key]
        # Numba would refer to a large array by its address, and see later changes.
        return node.value.copy("K") if isinstance(node.value, np.ndarray) else node.value


def _machine_code(module: Any, result: Any, label: str) -> Compiled:
    for value in (*module.functions, *module.global_variables):
        is_kept = value.name.startswith((ENVIRONMENT, ADDRESS, "llvm.")) or value.name == "handler"
        # LLVM could give an internal function other parameters, which the pruning relies on.
        is_kept |= value.name in memory.COUNTERS
        if not (value.is_declaration or is_kept):
            value.linkage = "internal"
        elif value.name.startswith(ENVIRONMENT):
            value.linkage = "linkonce_any"  # Dropped if unused, never taken for a constant.
    machine = loader.target_machine()
    # Reference counts stand in the way of vectorization, and can be pruned only after inlining.
    for vectorize in (False, True):
        tuning = llvm.create_pipeline_tuning_options(speed_level=3 if vectorize else 2)
        tuning.loop_vectorization = tuning.slp_vectorization = vectorize
        tuning.loop_unrolling = tuning.loop_interleaving = vectorize
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(module, builder)
        if not vectorize:
            link_vector_math(module)

    names = [value.name for value in (*module.functions, *module.global_variables)]
    code = loader.MachineCode.of(module)
    if any(name.startswith(internals.UNRESOLVED) for name in code.imports):
        raise RegistrationError(f"{label} has helpers that call each other in a circle")
    environments = {n: internals.find_environment(n) for n in names if n.startswith(ENVIRONMENT)}
    is_portable = not any(name.startswith(ADDRESS) for name in names) and not any(
        env.consts for env in environments.values() if env is not None
    )
    return Compiled(code, list(environments), None if is_portable else (environments, result))
