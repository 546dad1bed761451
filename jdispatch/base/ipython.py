"""All that jdispatch takes from IPython beyond its documented interface."""

import sys
from collections.abc import Callable, Iterable
from typing import Any


def running_shell() -> Any:
    """The IPython shell of this process, or `None`."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def cell_name(file: str) -> str | None:
    """The notebook's name, such as `In[3]`, for the cell compiled as `file`. IPython 7 has none."""
    shell = running_shell()
    namer = shell and getattr(shell.compile, "format_code_name", None)
    label = namer and namer(file)
    return label[1] if label else None


def has_autoreload() -> bool:
    return _autoreload() is not None


def reload_in_full(modules: Iterable[str]) -> None:
    """Has `%autoreload` run these modules again when they change, and not patch their functions."""
    # IPython 9 patches what it can, and reloads in full a module whose old source it lacks.
    magics = _autoreload()
    if patcher := magics and getattr(magics._reloader, "deduper_reloader", None):
        patcher.source_by_modname.update(dict.fromkeys(modules, ""))


def before_showing(kind: type[Exception], prepare: Callable[[Exception], None]) -> None:
    """Calls `prepare` on each error of this class before the shell prints its traceback."""

    def render(error: Exception) -> list[str]:
        prepare(error)
        formatter = running_shell().InteractiveTB
        return formatter.structured_traceback(type(error), error, error.__traceback__)

    kind._render_traceback_ = render  # type: ignore[attr-defined]


def is_in_container(printer: Any) -> bool:
    """Whether a pretty printer is in the middle of a list or the like."""
    return len(printer.stack) > 1


def _autoreload() -> Any:
    return running_shell().magics_manager.registry.get("AutoreloadMagics")
