"""Runs each kernel pinned, and checks it against the declared types and the catch-all."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jdispatch.api.scopes import use_kernel
from jdispatch.inspection.comparison import on_host
from jdispatch.inspection.opcheck.subject import Check, Failed, Skipped, Subject
from jdispatch.registry import contexts
from jdispatch.registry.foreign_kernel import KernelCall
from jdispatch.registry.kernel import CATCH_ALL
from jdispatch.registry.selection import refusal
from jdispatch.registry.traits import SideEffect


class Kernels:
    def __init__(self, subject: Subject, seen: KernelCall) -> None:
        self._subject, self._seen = subject, seen
        self._reference: tuple[str, list[Any]] | None = None

    def checks(self) -> Iterator[Check]:
        """The catch-all comes first. The first kernel to pass is the reference for the rest."""
        for name in sorted(self._subject.table.kernels, key=lambda name: name != CATCH_ALL):
            yield f"kernel `{name}`", functools.partial(self.check, name)

    def _device(self, name: str) -> Any:
        """`None` for where the arguments are, or the CPU for a kernel that runs only there."""
        kernel = self._subject.table.kernels[name]
        why = refusal(kernel, self._seen)
        if why is None:
            return None
        if refusal(kernel, dataclasses.replace(self._seen, platform="cpu")):
            raise Skipped(why)
        return jax.local_devices(backend="cpu")[0]

    def check(self, name: str) -> None:
        subject = self._subject
        operands = subject.operands(self._device(name))
        with use_kernel(subject.operator, name), contexts.poison(True):
            results = jax.block_until_ready(subject.compiled(*operands))
        for argument, group in subject.groups().items():
            for index in group:
                before, after = on_host(subject.originals[index]), on_host(operands[index])
                if not np.array_equal(before, after, equal_nan=before.dtype.kind in "fc"):
                    raise Failed(f"it wrote to its input {argument}")
        if self._reference is None or subject.table.trait(SideEffect):
            self._reference = name, results
        elif text := subject.tolerance.difference(results, self._reference[1]):
            is_poisoned = subject.table.kernels[name].is_foreign and " is nan" in text
            hint = "; an output that it leaves unwritten holds NaN here" if is_poisoned else ""
            raise Failed(f"against `{self._reference[0]}`, {text}{hint}")
