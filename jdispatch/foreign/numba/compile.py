"""Compiles a Python function and its helpers to the machine code of one FFI handler.

Numba types and lowers the function. Optimization waits until the handler is around it, so that it
runs once, with the loop over rows in sight.
"""

import types
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import codegen, compiler, environment, errors, registry
from numba.core.compiler_lock import global_compiler_lock

from jdispatch.errors import RegistrationError
from jdispatch.foreign.llvm.loader import target_machine
from jdispatch.foreign.numba import handler as numba_handler
from jdispatch.foreign.numba.layout import Layout
from jdispatch.foreign.numba.loader import MachineCode
from jdispatch.registry.fingerprint import dotted_names, fingerprint, numba_overloads

_ENVIRONMENT = "_ZN08NumbaEnv"
_ADDRESS = "numba.dynamic.globals"
# Division by zero gives what it gives in JAX, not an exception.
_DEFAULTS = {"fastmath": False, "boundscheck": True, "error_model": "numpy"}
# By what Numba's message says.
_ADVICE = {
    "Module(<module 'jax": "Numba compiles NumPy and `math`, not JAX: write `np.` for `jnp.`.",
    "of <class 'function'>": "Mark each function that it calls with `@jd.numba_helper`.",
}
_helpers: dict[str, Any] = {}


def compile_handler(
    function: Any, options: Mapping[str, Any], layout: Layout, label: str
) -> MachineCode:
    """`options` are those of `numba.njit`; `label` names the kernel in errors."""
    with global_compiler_lock:
        return _compile(function, options, layout, label)


def _compile(function: Any, options: Mapping[str, Any], layout: Layout, label: str) -> MachineCode:
    target = registry.cpu_target
    source, own = _source(function, _DEFAULTS)
    options = {**own, **options}
    local_types = options.pop("locals")
    flags = compiler.Flags()
    target.options.parse_as_flags(flags, {**options, "nopython": True})
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    library = _Library(target.target_context.codegen(), source.__name__)
    signature = numba_handler.signature(layout)
    try:
        result = compiler.compile_extra(
            target.typing_context, target.target_context, _refreshed(source, options), signature,
            None, flags, local_types, library,
        )  # fmt: skip
    except (errors.NumbaError, errors.UnsupportedBytecodeError) as error:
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
    module = library.create_ir_module("handler")
    numba_handler.define_handler(module, result.target_context, result.fndesc, layout)
    library.add_ir_module(module)
    return _machine_code(library.linked(), result, label)


class _Library(codegen.JITCodeLibrary):
    """Collects IR and leaves it as it is."""

    def add_llvm_module(self, module: Any) -> None:
        self._final_module.link_in(module)

    def finalize(self) -> None:
        pass

    def linked(self) -> Any:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        return self._final_module


def _machine_code(module: Any, result: Any, label: str) -> MachineCode:
    for value in (*module.functions, *module.global_variables):
        is_kept = value.name.startswith((_ENVIRONMENT, _ADDRESS, "NRT_", "llvm."))
        if not (value.is_declaration or is_kept or value.name == "handler"):
            value.linkage = "internal"
        elif value.name.startswith(_ENVIRONMENT):
            value.linkage = "linkonce_any"  # Dropped if unused, never taken for a constant.
    machine = target_machine()
    # Reference counts stand in the way of vectorization, and can be pruned only after inlining.
    for vectorize in (False, True):
        tuning = llvm.create_pipeline_tuning_options(speed_level=3 if vectorize else 2)
        tuning.loop_vectorization = tuning.slp_vectorization = vectorize
        tuning.loop_unrolling = tuning.loop_interleaving = vectorize
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(module, builder)

    values = [*module.functions, *module.global_variables]
    imports = [v.name for v in values if v.is_declaration and not v.name.startswith("llvm.")]
    if any(name.startswith(codegen.RuntimeLinker.PREFIX) for name in imports):
        raise RegistrationError(f"{label} has helpers that call each other in a circle")
    names = [v.name for v in values if v.name.startswith(_ENVIRONMENT)]
    environments = {name: environment.lookup_environment(name) for name in names}
    is_portable = not any(v.name.startswith(_ADDRESS) for v in values) and not any(
        env.consts for env in environments.values() if env is not None
    )
    return MachineCode(
        machine.emit_object(module), imports, names, None if is_portable else (environments, result)
    )


def _source(function: Any, inherited: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The Python function behind a kernel or helper, and the options to compile it with."""
    own = getattr(function, "__jdispatch_helper__", None) or getattr(function, "targetoptions", {})
    # Numba's own threads abort the process when two of XLA's call them at once.
    kept = (*_DEFAULTS, "inline", "forceinline")
    options = {
        **{name: inherited[name] for name in _DEFAULTS},
        **{name: own[name] for name in kept if own.get(name) is not None},
        "locals": dict(getattr(function, "locals", {})),
    }
    return getattr(function, "py_func", function), options


def _refreshed(function: Any, options: Mapping[str, Any]) -> Any:
    """A copy of `function` whose helpers are compiled from what they are now.

    Numba freezes a function's globals when it first compiles it, so a dispatcher that the user
    holds may run helpers that have since been redefined.
    """
    code = function.__code__
    chains = dotted_names(code)

    def refresh(value: Any, paths: list[tuple[str, ...]]) -> Any:
        if isinstance(value, registry.CPUDispatcher) or _is_helper(value):
            return _helper(value, options)
        if type(value) is tuple:
            return tuple(refresh(item, []) for item in value)
        if isinstance(value, types.ModuleType):
            changed = refresh_scope(vars(value), paths)
            if changed:
                copy = types.ModuleType(value.__name__)
                vars(copy).update(vars(value), **changed)
                return copy
        return value

    def refresh_scope(scope: Mapping[str, Any], paths: Any) -> dict[str, Any]:
        names = {path[0] for path in paths if path} & scope.keys()
        new = {n: refresh(scope[n], [p[1:] for p in paths if p[:1] == (n,)]) for n in names}
        return {name: value for name, value in new.items() if value is not scope[name]}

    captured = {n: c.cell_contents for n, c in zip(code.co_freevars, function.__closure__ or ())}
    captured |= refresh_scope(captured, chains)
    scope = function.__globals__ | refresh_scope(function.__globals__, chains)
    cells = tuple(map(types.CellType, captured.values()))
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _is_helper(value: Any) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    if hasattr(value, "__jdispatch_helper__"):
        return True
    overloads = [] if value.__module__.startswith("numba.") else numba_overloads(value)
    return any(getattr(f, "__qualname__", "").startswith("register_jitable.") for f in overloads)


def _helper(function: Any, inherited: Mapping[str, Any]) -> Any:
    source, options = _source(function, inherited)
    signatures = [] if getattr(function, "_can_compile", True) else function.nopython_signatures
    key = fingerprint((function, sorted(options.items(), key=str), repr(signatures)))
    if key not in _helpers:
        # The dispatcher comes first, so that a recursive helper finds itself.
        dispatcher = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(source)
        _helpers[key] = dispatcher
        dispatcher.py_func = dispatcher._compiler.py_func = _refreshed(source, options)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile(bool(signatures))
    return _helpers[key]
