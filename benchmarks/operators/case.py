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
NAMESPACES = ("array", "nn", "linalg", "random")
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
    """Stock JAX's forms by name. The fastest counts. Leave it empty if JAX has none."""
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
    numpy: Mapping[str, Form] = dataclasses.field(default_factory=dict)
    """NumPy's and SciPy's forms. They take no part in a gradient race."""
    to_numpy: Form | None = None
    """Turns the arrays into what those forms prefer (a sparse matrix, a generator), untimed."""
    reference: Form | None = None
    """A JAX form that results are checked against, untimed. By default the first stock form."""
    compared: Callable[[list[np.ndarray]], Any] | None = None
    """What to compare of a PyTorch or NumPy form's results, where their values may differ from
    JAX's: magnitudes of eigenvectors, say, or the mean of random numbers."""
    target: float = 1
    """How many times as fast as the fastest peer ours should be, at the medium and large sizes."""
    is_accelerated: bool = False


def accelerated(
    operator: str, size: str, shape: str, arguments: Any, plain: Form, **fields: Any
) -> Case:
    """A case in which plain JAX code races itself under `jd.accelerate`."""
    import jdispatch as jd

    stock = {"plain": plain, **fields.pop("stock", {})}
    fields = {"target": 2, "is_accelerated": True, **fields}
    return Case(operator, size, shape, arguments, jd.accelerate(plain), stock, **fields)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def arrays_of(case: Case) -> list[np.ndarray]:
    """The same in every process."""
    return list(case.arguments(np.random.default_rng(0)))


def all_cases() -> Iterator[Case]:
    folder = pathlib.Path(__file__).parent
    for path in (p for name in NAMESPACES for p in sorted(folder.glob(f"{name}_*.py"))):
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
