"""Calls of custom operators that write to their arguments, as PyTorch records them.

Each written argument is described as a view of one of `_all_bases`. The call gives the operator's
results, or None if it has none, and then the new bases.
"""

from collections.abc import Sequence
from typing import Any

import jdispatch as jd


def is_plain_view(keyword: str) -> bool:
    """False for a keyword that describes a view by its strides."""
    return not (keyword.startswith("_") and keyword.endswith("_storage_offset"))


def call_functionally(
    op: Any, arguments: Sequence[tuple[str, bool, bool]], results: int, /, **given: Any
) -> list[Any]:
    """`arguments` has the name of each, whether it is keyword-only, and whether it is written."""
    bases = list(given["_all_bases"])

    def window(view: str) -> list[int]:
        keys = (f"{view}_slice_{part}" for part in ("dim", "start", "end"))
        return [given[key] for key in keys if key in given]

    def read(view: str) -> Any:
        if (index := given[f"{view}_base_index"]) is None:
            return None
        return jd.ops.aten.slice(bases[index], *window(view)) if window(view) else bases[index]

    def write(view: str, new: Any) -> None:
        if (index := given[f"{view}_base_index"]) is not None:
            scatter = jd.ops.aten.slice_scatter
            bases[index] = scatter(bases[index], new, *window(view)) if window(view) else new

    def views(name: str) -> list[str]:
        return [f"_{name}_{i}" for i in range(given[f"_{name}_length"] or 0)]

    def value(name: str, is_written: bool) -> Any:
        if not is_written:
            return given[name]
        if f"_{name}_length" not in given:
            return read(f"_{name}")
        return None if given[f"_{name}_length"] is None else list(map(read, views(name)))

    args = [value(name, written) for name, keyword, written in arguments if not keyword]
    kwargs = {name: value(name, written) for name, keyword, written in arguments if keyword}
    names = [name for name, _, written in arguments if written]
    is_ours = isinstance(op, jd.Operator)
    if is_ours and len(op.schema.functional_returns) != results + len(names):
        raise jd.ArgumentError(f"PyTorch's writes to {names}, so `{op.schema}` must do the same")
    returned = (op.functional if is_ours else op)(*args, **kwargs)
    returned = [returned] if results + len(names) == 1 else list(returned)
    for name, new in zip(names, returned[results:]):
        if f"_{name}_length" in given:
            for view, item in zip(views(name), new or ()):
                write(view, item)
        else:
            write(f"_{name}", new)
    return [*(returned[:results] or [None]), *bases]
