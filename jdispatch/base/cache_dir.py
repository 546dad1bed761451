"""Where compiled kernels and tuning results are kept between processes."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`JDISPATCH_CACHE_DIR`, or `jdispatch` in the user's cache folder. It may not exist yet.

    For a user with no home it is a path that can't be read or written, so nothing is kept.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jdispatch")
    try:
        return Path(os.environ.get("JDISPATCH_CACHE_DIR") or default).expanduser()
    except RuntimeError:
        return Path(os.devnull)
