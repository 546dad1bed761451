"""A compiled program as bytes, with what another process needs to run the kernels that it calls.

XLA's executable names each kernel's FFI target. Machine code travels with it. A NumPy kernel is
Python, so it is found again by its operator's name, and must be unchanged.
"""

import dataclasses
import functools
import pickle
import platform
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

from jdispatch.api.operators import OPERATORS, Operator, entry_of
from jdispatch.base import machine
from jdispatch.errors import UnsupportedError
from jdispatch.foreign.numba import installation
from jdispatch.foreign.numpy import plans
from jdispatch.foreign.numpy.handler import Plan
from jdispatch.foreign.numpy.kernels import NumpyKernel

_CUSTOM_CALL = re.compile(r'%([\w.-]+?)(?:\.\d+)? = .*custom_call_target="([^"]+)"(.*)')
_PLAN = re.compile(r"plan = (\d+)")
_MACHINE_CODE = "jdispatch_numba_", "jdispatch_compiled_"


def capture(program: jax.stages.Compiled) -> bytes:
    """Raises `UnsupportedError` if the program can't run outside this process."""
    from jax.experimental.serialize_executable import serialize

    executable: Any = program.runtime_executable()
    devices = executable.local_devices()
    if devices[0].platform != "cpu":
        raise UnsupportedError("only a program for a CPU can be saved; use `jax.export` for others")
    calls = {
        (target, int(plan[1]) if (plan := _PLAN.search(rest)) else None): name
        for name, target, rest in _CUSTOM_CALL.findall(program.as_text() or "")
    }
    steps = [step for call, name in calls.items() if (step := _preparation(name, *call))]
    environment = _environment(any(target.startswith(_MACHINE_CODE) for target, _ in calls))
    contents = steps, serialize(program), [device.id for device in devices]
    return pickle.dumps((environment, pickle.dumps(contents)))


def restore(data: bytes, path: str) -> jax.stages.Compiled:
    """The program that `capture` was given. `path` is for errors."""
    from jax.experimental.serialize_executable import deserialize_and_load

    saved, contents = pickle.loads(data)
    here = _environment("kernel compiler" in saved)
    if name := next((name for name in saved if saved[name] != here.get(name)), None):
        raise UnsupportedError(
            f"{path} was compiled with another {name}: {saved[name]}, where this process has "
            f"{here.get(name)}. Save it again here; `programs=False` loads the rest of it"
        )
    steps, (executable, in_tree, out_tree), numbers = pickle.loads(contents)
    devices = {device.id: device for device in jax.local_devices(backend="cpu")}
    if not devices.keys() >= set(numbers):
        raise UnsupportedError(
            f"{path} needs {max(numbers) + 1} CPU devices: set `jax_num_cpu_devices`"
        )
    for step in steps:
        step()
    chosen = [devices[number] for number in numbers]
    return deserialize_and_load(executable, in_tree, out_tree, "cpu", chosen)


def _environment(has_machine_code: bool) -> dict[str, str]:
    """All that the code depends on."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    found = {
        "system": f"{platform.system()} {platform.machine()}",
        "version of Python": ".".join(platform.python_version_tuple()[:2]),
        "version of JAX": jax.__version__,
        "version of jaxlib": jaxlib.__version__,
        "version of jdispatch": sys.modules["jdispatch"].__version__,
        "version of NumPy": np.__version__,
        "CPU": " ".join([machine.processor(), *extensions.get("found", ())]),
    }
    if has_machine_code:
        found["kernel compiler"] = installation.llvm_problem() or _kernel_compiler()
    return found


def _kernel_compiler() -> str:
    from importlib.metadata import version

    from jdispatch.foreign.numba.loader import toolchain
    from jdispatch.registry.fingerprint import fingerprint

    return f"Numba {version('numba')} in the setup {fingerprint(toolchain())[:16]}"


def _preparation(name: str, target: str, plan: int | None) -> Callable[[], Any] | None:
    """What a new process must call before it loads a program that calls `target`."""
    if target.startswith("lapack_"):
        return _start_lapack
    if target.startswith(_MACHINE_CODE):
        from jdispatch.foreign.llvm import targets as generated
        from jdispatch.foreign.numba import targets as numba

        for module in (generated, numba):
            if target in module.portable:
                return functools.partial(module.adopt, target, module.portable[target])
        why = "its Numba code is not of the kind that can be kept on disk"
    elif target.startswith("jdispatch_numpy_") and (found := _NumpyCall.of(target, plan)):
        return found
    elif target.startswith("jdispatch_") or "python" in target:
        why = "it calls a library or a Python object of this process"
    else:
        return None  # XLA's own, or one that the user registers.
    raise UnsupportedError(f"a program with the call `{name}` can't be saved: {why}")


def _start_lapack() -> None:
    """JAX finds LAPACK's functions when it lowers a call. A program would crash before that."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))


@dataclasses.dataclass(frozen=True)
class _NumpyCall:
    operator: Operator[..., Any]
    kernel: str
    target: str
    key: int
    plan: dict[str, Any]
    """Its fields, but for the function."""

    @classmethod
    def of(cls, target: str, key: Any) -> "_NumpyCall | None":
        for operator in list(OPERATORS.values()):
            for name, kernel in _numpy_kernels(operator).items():
                if kernel.has_plan(key):
                    names = {field.name for field in dataclasses.fields(Plan)} - {"function"}
                    plan = {name: getattr(plans.by_key[key], name) for name in names}
                    return cls(operator, name, target, key, plan)
        return None

    def __call__(self) -> None:
        kernel = _numpy_kernels(self.operator).get(self.kernel)
        if kernel and kernel.target == self.target:
            lease = kernel.lease(Plan(function=kernel.function, **self.plan))
            if lease.key == self.key:
                _leases.add(lease)
                return
        raise UnsupportedError(
            f"the kernel `{self.kernel}` of {self.operator.name} is not the one that the program "
            "was saved with. Save it again"
        )


_leases: set[plans.Lease] = set()
"""A loaded program can't hold its own, and may outlive the kernel's registration."""


def _numpy_kernels(operator: Operator[..., Any]) -> dict[str, NumpyKernel]:
    table = entry_of(operator).table
    kernels = table.kernels.items() if table else ()
    return {name: kernel.fn for name, kernel in kernels if type(kernel.fn) is NumpyKernel}
