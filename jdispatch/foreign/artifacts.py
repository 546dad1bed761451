"""Machine code kept on disk by content. Any number of processes may read and write at once."""

import contextlib
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator

from jdispatch.base.cache_dir import cache_dir

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_PATIENCE_SECONDS = 2.0


def load(kind: str, key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    try:
        entry = (cache_dir() / kind / key).read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_SIZE], entry[_CHECKSUM_SIZE:]
    return data if checksum == _checksum(key, data) else None


def store(kind: str, key: str, data: bytes) -> None:
    """Stores `data` atomically. With a full or read-only disk, it is built again next time."""
    folder = cache_dir() / kind
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            draft = os.path.join(staging, key)
            with open(draft, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(draft, folder / key)


@contextlib.contextmanager
def compiling(label: str) -> Iterator[None]:
    """Says on stderr what is being compiled, once that takes long enough to look like a hang."""
    notice = f"jdispatch: compiling {label} ..."
    timer = threading.Timer(_PATIENCE_SECONDS, lambda: print(notice, file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
