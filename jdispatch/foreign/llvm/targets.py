"""FFI targets for generated machine code, named and kept on disk by content."""

import hashlib
import threading
from collections.abc import Callable, Sequence

from jdispatch.foreign import artifacts, xla_abi
from jdispatch.foreign.llvm import loader
from jdispatch.foreign.llvm.loader import MachineCode

_building = threading.RLock()
portable: dict[str, MachineCode] = {}
"""The code of each target, for a program that is saved."""


def target(
    kind: str, key: str, label: str, build: Callable[[], MachineCode], sources: Sequence[str] = ()
) -> str:
    """The name of a CPU target: registered already, else loaded from disk, else built.

    Args:
        kind: A word that starts the name, and names the cache's folder.
        key: Text that determines the code, given `loader.toolchain(*sources)`.
        label: What is being compiled, for the notice about a slow build.
        build: Makes the code.
    """
    digest = hashlib.sha256(f"{loader.toolchain(*sources)}\n{key}".encode()).hexdigest()
    name = f"jdispatch_{kind}_{digest[:32]}"
    with _building:
        if not xla_abi.is_registered(name, "cpu"):
            if stored := artifacts.load(kind, digest):
                code = MachineCode.from_bytes(stored)
            else:
                with artifacts.compiling(label):
                    code = build()
                artifacts.store(kind, digest, code.to_bytes())
            adopt(name, code)
    return name


def adopt(name: str, code: MachineCode) -> None:
    """Registers code under the name that `target` gave it, here or in another process."""
    with _building:
        if not xla_abi.is_registered(name, "cpu"):
            xla_abi.register_target(name, "cpu", execute=loader.load(code))
            portable[name] = code
