"""The winners that `autotune` has found, and the file that keeps them between processes."""

import contextlib
import dataclasses
import json
import os
import platform
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jdispatch.base.cache_dir import cache_dir
from jdispatch.base.machine import processor
from jdispatch.registry import contexts
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.kernel import Kernel
from jdispatch.registry.objects import is_handle
from jdispatch.schema import PLAIN, describe

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Key:
    device: str
    operator: str
    arguments: str
    code: str
    """A digest of the kernels that can take the call, and of their order."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    winner: str | None
    """`None` if no kernel was clearly faster than the first in order."""
    seconds: Mapping[str, float]
    rejected: Mapping[str, str]
    """Each kernel that was not timed, and what was wrong with it."""


class _Unusable(Exception):
    """The file must stay as it is."""


class Store:
    """One tuning file. It is read once, so that all of a process's programs choose alike."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: dict[Key, Outcome] = {}
        self.operators: set[str] = set()
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> set[str]:
        """Takes in what other processes have stored. Returns the operators with a new winner."""
        try:
            found = _parse(self.path)
        except (_Unusable, OSError):
            return set()
        except ValueError:
            try:
                with self._locked():
                    found = self._read_or_set_aside()
            except (_Unusable, OSError) as error:
                warnings.warn(f"{self.path} is damaged and is ignored ({error})", stacklevel=2)
                return set()
        return self._take(found)

    def save(self, key: Key, outcome: Outcome) -> None:
        """Merges one outcome into the file."""
        self._take({key: outcome})
        if contexts.interpreting.value:  # Times taken in Python say nothing to other processes.
            return
        try:
            with self._locked():
                self._write({**self._read_or_set_aside(), key: outcome})
        except (_Unusable, OSError) as error:
            text = f"tuning results last for this process alone, as {self.path} can't be written"
            warnings.warn(f"{text}: {error}", stacklevel=2)

    def _take(self, found: Mapping[Key, Outcome]) -> set[str]:
        with self._lock:
            winners = {key: outcome.winner for key, outcome in self.outcomes.items()}
            self.outcomes = {**self.outcomes, **found}
            self.operators = {key.operator for key in self.outcomes}
        return {key.operator for key, new in found.items() if new.winner != winners.get(key)}

    def _read_or_set_aside(self) -> dict[Key, Outcome]:
        try:
            return _parse(self.path)
        except ValueError as error:
            handle, aside = tempfile.mkstemp(
                prefix=f"{self.path.name}.damaged-", dir=self.path.parent
            )
            os.close(handle)
            os.replace(self.path, aside)
            warnings.warn(f"{self.path} is damaged ({error}); it is now {aside}", stacklevel=2)
            return {}

    def _write(self, outcomes: Mapping[Key, Outcome]) -> None:
        entries = [{**vars(key), **vars(outcome)} for key, outcome in outcomes.items()]
        draft = self.path.with_suffix(".draft")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump({"version": VERSION, "entries": entries}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl  # Here, so that a system without it can still import jdispatch.

        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.path.with_suffix(".lock"), "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _parse(path: Path) -> dict[Key, Outcome]:
    """Raises `ValueError` for a damaged file."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > VERSION:
            raise _Unusable("it is from a newer version of jdispatch")
        if content["version"] != VERSION or not isinstance(content["entries"], list):
            raise ValueError(f"it is not a list of entries in version {VERSION}")
        return dict(map(_entry, content["entries"]))
    except FileNotFoundError:
        return {}
    except (TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _entry(entry: Any) -> tuple[Key, Outcome]:
    names = [entry[field.name] for field in dataclasses.fields(Key)]
    seconds = {name: float(time) for name, time in entry["seconds"].items()}
    texts = (*names, *entry["rejected"].values())
    if not all(isinstance(x, str) for x in texts) or entry["winner"] not in (None, *seconds):
        raise ValueError("an entry has a field of the wrong type")
    return Key(*names), Outcome(entry["winner"], seconds, entry["rejected"])


_stores: dict[Path, Store] = {}
_digests: "weakref.WeakKeyDictionary[Kernel, str]" = weakref.WeakKeyDictionary()


def store() -> Store:
    folder = cache_dir()
    return _stores.get(folder) or _stores.setdefault(folder, Store(folder / "tuning.json"))


def key_of(call: KernelCall, eligible: Sequence[Kernel]) -> Key | None:
    """`None` if this machine has no device of the call's platform."""
    try:
        devices = jax.local_devices(backend=call.platform)
    except RuntimeError:
        return None
    device = ", ".join(sorted({device.device_kind for device in devices}))
    if call.platform == "cpu":
        device += f" {platform.machine()} {processor()} x{os.cpu_count()}"
    code = [(kernel.name, kernel.opt_in, _digest(kernel)) for kernel in eligible]
    return Key(device, call.schema.full_name, _arguments(call), fingerprint(code)[:32])


def _digest(kernel: Kernel) -> str:
    """Taken once: a kernel that counts its calls, or fills a cache, has not been edited."""
    if kernel not in _digests:
        fn = kernel.fn
        _digests[kernel] = (
            fn.lasting_fingerprint() if isinstance(fn, ForeignKernel) else fingerprint(fn)
        )
    return _digests[kernel]


def _arguments(call: KernelCall) -> str:
    names = [argument.name for argument in call.schema.arguments]
    names += map(str, range(len(names), len(call.arguments)))
    return ", ".join(
        f"{name}{jax.tree_util.keystr(path)}={_text(leaf)}"
        for name, value in zip(names, call.arguments)
        for path, leaf in jax.tree.leaves_with_path(value, is_handle)
    )


def _text(leaf: Any) -> str:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return describe(leaf)
    return repr(leaf) if isinstance(leaf, PLAIN) else type(leaf).__qualname__
