"""State that changes what a trace means. Each value is part of every one of JAX's cache keys."""

import contextlib
import itertools
import threading

import jax

pins = jax.make_user_context(())
"""Sorted pairs of an operator's full name and the name of the kernel pinned for it."""

autocast_dtype = jax.make_user_context(None)
"""The lower precision of the innermost `autocast`, if any."""

poison = jax.make_user_context(False)
"""Whether outputs that a foreign kernel asked not to have zeroed arrive full of garbage."""

interpreting = jax.make_user_context(False)
"""Whether Numba kernels run as Python."""

racing = jax.make_user_context(False)
"""Whether a pinned catch-all is rewritten and compiled, as it is when it is chosen."""

inspecting = jax.make_user_context(False)
"""Whether the trace is made to be read, so that every operator call must stay in it."""

lock = threading.RLock()
"""Held while the registry changes. No user code that may import or wait runs under it."""

_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)


def epoch() -> int:
    """A number that changes whenever the traces are invalidated."""
    return _epoch.value


def invalidate_traces() -> None:
    """Makes every function that JAX has traced or compiled trace again at its next call."""
    _epoch.set_global(next(_epochs))
    # Nothing cached under the old epoch can be reached again, so it would only take up memory.
    # JAX's list of caches may grow meanwhile, if another thread is importing a part of it.
    with contextlib.suppress(RuntimeError):
        jax.clear_caches()
