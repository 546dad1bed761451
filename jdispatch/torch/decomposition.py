"""Has PyTorch remove a program's mutations, and expand the operators that jdispatch lacks."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import jdispatch as jd
from jdispatch.errors import UnsupportedError
from jdispatch.foreign.torch import internals
from jdispatch.torch.nodes import all_nodes, name_of, uses_default_dtype


def counterparts(overloads: Iterable[Any]) -> dict[Any, Any]:
    """The jdispatch operator of the same name, for each overload that has one."""
    names = {overload: name_of(overload) for overload in overloads}
    namespaces = {overload.namespace for overload in names}
    ours = {op.name: op for namespace in namespaces for op in jd.list_operators(namespace)}
    return {overload: ours[name] for overload, name in names.items() if name in ours}


def decompose(program: Any) -> Any:
    """The result takes and returns the leaves of what `program` does."""
    table = torch.export.default_decompositions().materialize()
    kept = counterparts(table)
    with warnings.catch_warnings(), _default_dtype_of(program):
        # PyTorch's own copying of a program trips over a class that it has deprecated.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        try:
            # Rebuilding a class among the inputs or outputs, such as a cache, would be traced too.
            return internals.flattened(program).run_decompositions(
                {overload: rule for overload, rule in table.items() if overload not in kept}
            )
        except (AssertionError, RuntimeError) as error:
            raise UnsupportedError(f"PyTorch can't decompose the program: {error}") from error


@contextlib.contextmanager
def _default_dtype_of(program: Any) -> Iterator[None]:
    """Decomposing traces the program again, which must give the dtypes that the export found."""
    current = torch.get_default_dtype()
    telling = filter(uses_default_dtype, all_nodes(program.graph_module))
    torch.set_default_dtype(next((node.meta["val"].dtype.to_real() for node in telling), current))
    try:
        yield
    finally:
        torch.set_default_dtype(current)
