"""Where compiled kernels and tuning results are kept between processes."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`JDISPATCH_CACHE_DIR`, or `jdispatch` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("JDISPATCH_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jdispatch"
