"""One operator at one size, with the rivals that it races."""

import dataclasses
import importlib
import importlib.util
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

SIZES = ("tiny", "small", "medium", "large")
Form = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """Every form takes the arrays that `arguments` returns, and gives the same results.

    A PyTorch result whose length depends on the data may stop before the others' padding.
    """

    operator: str
    """Such as `"array::sort"`."""
    size: str
    """One of `SIZES`. A tiny case, of about 8 elements, races stock JAX alone."""
    shape: str
    """How the table describes the size."""
    arguments: Callable[[np.random.Generator], Sequence[np.ndarray]]
    ours: Form
    stock: Mapping[str, Form]
    """Stock JAX's forms by name. The fastest counts, and the first is the reference."""
    torch: Mapping[str, Form] = dataclasses.field(default_factory=dict)
    gradient: tuple[int, ...] = ()
    """Positions of arguments. If any, a second race adds their gradients from the first result."""
    data: str = "random"
    """Or "sorted", "constant", "skewed": a forward race against stock JAX alone."""
    compile_torch: bool = False
    """Whether `torch.compile` is known to be faster here, so that it always takes part."""
    to_torch: Form | None = None
    """Turns the tensors into those that PyTorch prefers (int64 labels, a layout), untimed."""
    tolerance: float = 1e-4


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def all_cases() -> Iterator[Case]:
    folder = pathlib.Path(__file__).parent
    for path in sorted([*folder.glob("array_*.py"), *folder.glob("nn_*.py")]):
        yield from importlib.import_module(f"{__package__}.{path.stem}").cases()


def _on_first_use(name: str) -> Any:
    if name not in sys.modules:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


# Case modules take `torch` from here and touch it only inside their forms, so that the processes
# which time a first call don't spend seconds importing it. It is `None` if not installed.
torch = _on_first_use("torch")
