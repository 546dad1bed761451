"""Keeps jdispatch's own frames out of tracebacks. `JAX_TRACEBACK_FILTERING=off` shows them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jdispatch.base import compat

F = TypeVar("F", bound=Callable[..., Any])


def shorten(error: BaseException) -> None:
    """Leaves the user's frames in `error` and in its cause."""
    for link in filter(None, (error, error.__cause__)):
        last = entry = compat.without_our_frames(link).__traceback__
        while entry:
            # JAX calls a primitive's rules through context managers that it uses as decorators.
            if entry.tb_frame.f_globals is not vars(contextlib):
                last = entry
            entry = entry.tb_next
        if last:
            last.tb_next = None


def boundary(fn: F) -> F:
    """Marks a public function: an error that comes out of it has none of our frames."""

    @functools.wraps(fn)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            shorten(error)
            raise

    return cast(F, public)
