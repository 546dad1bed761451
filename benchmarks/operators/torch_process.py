"""Runs PyTorch's forms in a process of their own, which may be another Python installation's.

The two processes take turns, and each times its own calls.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..harness import Rival
from .case import Case, Form, all_cases, arrays_of, torch

# After its last task, an OpenMP thread spins for about this many seconds.
_SPINNING = 0.01
Rivals = Callable[[Case, np.ndarray | None], dict[str, Rival]]
"""Gives PyTorch's rivals for a case, with gradients if there is a cotangent."""


@contextlib.contextmanager
def started(python: str, always_compile: bool) -> Iterator[tuple[str | None, Rivals]]:
    """PyTorch's version, if `python` has it, and its rivals."""
    command = [python, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(*request: Any) -> Any:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            succeeded, answer = pickle.load(process.stdout)
            if not succeeded:
                raise RuntimeError(f"PyTorch's process failed:\n{answer}")
            return answer

        def rivals(case: Case, cotangent: np.ndarray | None) -> dict[str, Rival]:
            if version is None or not case.torch:
                return {}
            names = ask("prepare", _key(case), cotangent, always_compile or case.compile_torch)
            return {
                name: Rival(*(functools.partial(ask, what, name) for what in ("call", "seconds")))
                for name in names
            }

        version = ask("version")
        yield version, rivals


def _key(case: Case) -> tuple[str, ...]:
    return case.operator, case.size, case.shape, case.data


class _Server:
    def __init__(self) -> None:
        self.rivals: dict[str, Rival] = {}

    @functools.cached_property
    def cases(self) -> dict[tuple[str, ...], Case]:
        return {_key(case): case for case in all_cases()}

    def version(self) -> str | None:
        if torch is None or (_on_gpu() and not torch.cuda.is_available()):
            return None
        return str(torch.__version__)

    def prepare(self, key: tuple[str, ...], cotangent: Any, also_compiled: bool) -> list[str]:
        from ..torch_peer import pinned

        case = self.cases[key]
        as_tensor = functools.partial(torch.tensor, device="cuda" if _on_gpu() else "cpu")
        tensors = list(map(as_tensor, arrays_of(case)))
        tensors = list(case.to_torch(*tensors)) if case.to_torch else tensors
        forms = {f"torch {name}": form for name, form in case.torch.items()}
        if also_compiled:
            torch.compiler.reset()
            forms |= {f"{n} compiled": torch.compile(f, dynamic=False) for n, f in forms.items()}
        if cotangent is not None:
            for position in case.gradient:
                tensors[position].requires_grad_()
            backward = functools.partial(_with_gradient, case.gradient, as_tensor(cotangent))
            forms = {name: functools.partial(backward, form) for name, form in forms.items()}
        if _on_gpu():
            forms = {name: functools.partial(_awaited, form) for name, form in forms.items()}
        self.rivals = {n: pinned(functools.partial(f, *tensors)) for n, f in forms.items()}
        return list(forms)

    def call(self, name: str) -> list[np.ndarray]:
        return [tensor.detach().cpu().numpy() for tensor in jax.tree.leaves(self.rivals[name]())]

    def seconds(self, name: str, calls: int) -> float:
        seconds = self.rivals[name].seconds(calls)
        time.sleep(_SPINNING)
        return seconds


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _with_gradient(positions: Sequence[int], cotangent: Any, form: Form, *tensors: Any) -> Any:
    result = form(*tensors)
    result = result[0] if isinstance(result, tuple) else result
    return result, torch.autograd.grad(result, [tensors[i] for i in positions], cotangent)


def _awaited(form: Form, *tensors: Any) -> Any:
    result = form(*tensors)
    torch.cuda.synchronize()
    return result


def _serve() -> None:
    answers, server = os.fdopen(os.dup(1), "wb"), _Server()
    os.dup2(2, 1)  # Whatever a library prints stays out of the answers.
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = True, getattr(server, name)(*arguments)
        except Exception:
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
