"""Builds C++ and CUDA source into shared libraries, kept on disk by content."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import platform
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jdispatch.base.machine import processor
from jdispatch.errors import RegistrationError
from jdispatch.foreign import artifacts
from jdispatch.foreign.native import inputs
from jdispatch.registry.fingerprint import fingerprint

_CHOOSES_A_GPU = re.compile("-arch|-gencode|--gpu-architecture|--generate-code")
_OWN_CODE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_libraries: dict[str, ctypes.CDLL] = {}
_building = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Language:
    name: str
    variable: str
    """The environment variable that names its compiler."""
    compiler: str
    suffix: str
    host_prefix: str
    """What an option for the host's compiler starts with."""


CPP = Language("C++", "CXX", "c++", ".cc", "")
CUDA = Language("CUDA", "NVCC", "nvcc", ".cu", "-Xcompiler=")


@dataclasses.dataclass(frozen=True)
class _Survey:
    """What a build depends on, at one moment."""

    compiler: tuple[str, ...]
    stamps: dict[Path, Any]
    digest: str
    is_complete: bool
    """Whether the compiler gave its list of files."""


class Source:
    """Text, or a file that is read anew each time."""

    def __init__(self, language: Language, code: str | Path, flags: tuple[str, ...]) -> None:
        self.language, self.code, self.flags = language, code, flags
        self._survey: _Survey | None = None

    def digest(self) -> str:
        """Covers the code, the compiler, the flags, and each file that a build would read."""
        return self._surveyed().digest

    def library(self, label: str) -> ctypes.CDLL:
        """The loaded library, built unless it is cached. `label` names the kernel in errors."""
        with _building:
            survey = self._surveyed()
            if survey.digest not in _libraries:
                image = artifacts.load("native", survey.digest)
                if image is None:
                    with artifacts.compiling(label):
                        image = self._compile(label)
                    if survey.is_complete and self.digest() == survey.digest:
                        artifacts.store("native", survey.digest, image)
                _libraries[survey.digest] = load_image(image, label)
            return _libraries[survey.digest]

    def _surveyed(self) -> _Survey:
        """The compiler is asked for its list again only if something on the last one changed."""
        compiler, survey = self._compiler(), self._survey
        if survey is None or survey.compiler != compiler or survey.stamps != _stamps(survey.stamps):
            survey = self._survey = self._new_survey(compiler)
        return survey

    def _new_survey(self, compiler: tuple[str, ...]) -> _Survey:
        included, files = None, [self.code] if isinstance(self.code, Path) else []
        if is_found := shutil.which(compiler[0]):
            with self._command(compiler) as (command, folder):
                included = inputs.included(command)
            files += [file for file in included or () if file.parent != folder]
            files += inputs.linked(compiler, self.flags)
        stamps = _stamps(file.absolute() for file in files)
        # Code tuned with `-march=native` may not run on another machine that shares the cache.
        is_native = any("native" in flag for flag in (*compiler[1:], *self.flags))
        digest = fingerprint((
            self.code if isinstance(self.code, str) else None, self.flags, self._architectures(),
            [hashlib.sha256(file.read_bytes()).hexdigest() for file in stamps if stamps[file]],
            is_found and _version(compiler), _OWN_CODE, platform.machine(),
            is_native and (platform.node(), processor()),
            # With no list, nothing says that two builds are alike.
            secrets.token_hex(16) if is_found and included is None else None,
        ))  # fmt: skip
        return _Survey(compiler, stamps, digest, included is not None)

    def _compiler(self) -> tuple[str, ...]:
        language = self.language
        name, *options = shlex.split(os.environ.get(language.variable, "")) or [language.compiler]
        return (shutil.which(name) or name, *options)

    def _architectures(self) -> list[str]:
        """Options that build for this machine's GPUs, unless the flags choose."""
        is_chosen = any(map(_CHOOSES_A_GPU.match, (*self._compiler(), *self.flags)))
        if self.language is not CUDA or is_chosen:
            return []
        return [f"-gencode=arch=compute_{n},code=sm_{n}" for n in _compute_capabilities()]

    @contextlib.contextmanager
    def _command(self, compiler: tuple[str, ...]) -> Iterator[tuple[list[str], Path]]:
        """All of the command that bears on what is read, and a folder that lasts meanwhile."""
        # GCC would otherwise share an inline function's statics with the source's earlier versions.
        is_gcc = self.language is CUDA or "Free Software Foundation" in _version(compiler)
        host = ["-fPIC", *["-fno-gnu-unique"] * is_gcc]
        with tempfile.TemporaryDirectory(prefix="jdispatch-") as folder:
            source, search = self.code, []
            if isinstance(source, str):
                source = Path(folder, f"kernel{self.language.suffix}")
                source.write_text(str(self.code), encoding="utf-8")
                search = ["-I", os.curdir]
            command = [
                *compiler, "-O3", "-std=c++17", "-isystem", jax.ffi.include_dir(),
                *(self.language.host_prefix + option for option in host),
                *search, str(source), *self.flags,
            ]  # fmt: skip
            yield command, Path(folder)

    def _compile(self, label: str) -> bytes:
        compiler, language = self._compiler(), self.language
        if not shutil.which(compiler[0]):
            raise RegistrationError(
                f"{label} needs a {language.name} compiler, and `{compiler[0]}` was not found. "
                f"Install one, or name it in the environment variable {language.variable}"
            )
        with self._command(compiler) as (command, folder):
            output = folder / "kernel.so"
            command += [*self._architectures(), "-shared", "-o", str(output)]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if run.returncode:
                said = (run.stdout + run.stderr).replace(f"{folder}{os.sep}", "").rstrip()
                raise RegistrationError(f"{label} does not compile:\n{said}")
            return output.read_bytes()


def _stamps(files: Iterable[Path]) -> dict[Path, Any]:
    """For each file, what changes when it is written; `None` if it is gone."""
    stamps: dict[Path, Any] = dict.fromkeys(files)
    for file in stamps:
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def _compute_capabilities() -> list[str]:
    """Those of this machine's NVIDIA GPUs, such as `"90"`."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return sorted({device.compute_capability.replace(".", "") for device in devices})


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    run = subprocess.run([*compiler, "--version"], capture_output=True, text=True, errors="replace")
    return f"{compiler} {run.stdout}"


def load_image(image: bytes, label: str) -> ctypes.CDLL:
    """Loads a private copy of a shared library, which no later build can change."""
    with tempfile.TemporaryDirectory(prefix="jdispatch-") as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(image)
        return load_file(path, label)


def load_file(path: Path, label: str) -> ctypes.CDLL:
    # A library that was linked with `-ffast-math` makes the thread that loads it, and each thread
    # started from that one, take denormal numbers for zero.
    libm, environment = ctypes.CDLL(None), (ctypes.c_uint64 * 64)()
    libm.fegetenv(environment)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RegistrationError(f"{label} can't be loaded: {error}") from None
    finally:
        libm.fesetenv(environment)
