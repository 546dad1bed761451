"""Builds C++ and CUDA source into shared libraries, kept on disk by content."""

import ctypes
import dataclasses
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jdispatch.errors import RegistrationError
from jdispatch.foreign import artifacts
from jdispatch.registry.fingerprint import fingerprint

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)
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
class Source:
    """Text, or a file that is read anew each time."""

    language: Language
    code: str | Path
    flags: tuple[str, ...]

    def digest(self) -> str:
        """Covers the code, the flags, the files that they name, and the user's headers."""
        named = [Path(flag).read_bytes() for flag in self.flags if os.path.isfile(flag)]
        return fingerprint((self.language.name, self.flags, named, self._with_headers()))

    def library(self, label: str) -> ctypes.CDLL:
        """The loaded library, built unless it is cached. `label` names the kernel in errors."""
        with _building:
            command = self._compiler(label)
            # Code tuned with `-march=native` may not run on another machine that shares the cache.
            machine = platform.machine(), platform.node() * any("native" in f for f in self.flags)
            key = fingerprint((self.digest(), _version(command), jaxlib.__version__, machine))
            if key not in _libraries:
                image = artifacts.load("native", key)
                if image is None:
                    image = self._compile(command, label)
                    artifacts.store("native", key, image)
                _libraries[key] = load_image(image, label)
            return _libraries[key]

    def _with_headers(self) -> list[bytes]:
        pairs = zip(("", *self.flags), self.flags)
        folders: list[Any] = [
            f.removeprefix("-I") for before, f in pairs if before == "-I" or f[:2] == "-I"
        ]
        files: list[tuple[Path, bytes]]
        if isinstance(self.code, Path):
            files = [(self.code.parent, self.code.read_bytes())]
        else:
            files = [(Path(), self.code.encode())]
        seen = set()
        for folder, text in files:
            for name in _INCLUDE.findall(text):
                for header in (Path(f, os.fsdecode(name)).resolve() for f in (folder, *folders)):
                    if header not in seen and header.is_file():
                        seen.add(header)
                        files.append((header.parent, header.read_bytes()))
        return [text for _, text in files]

    def _compiler(self, label: str) -> tuple[str, ...]:
        language = self.language
        name, *options = shlex.split(os.environ.get(language.variable, "")) or [language.compiler]
        if not (path := shutil.which(name)):
            raise RegistrationError(
                f"{label} needs a {language.name} compiler, and `{name}` was not found. "
                f"Install one, or name it in the environment variable {language.variable}"
            )
        return (path, *options)

    def _compile(self, compiler: tuple[str, ...], label: str) -> bytes:
        # GCC would otherwise share an inline function's statics with the source's earlier versions.
        is_gcc = self.language is CUDA or "Free Software Foundation" in _version(compiler)
        host = ["-fPIC", *["-fno-gnu-unique"] * is_gcc]
        with tempfile.TemporaryDirectory(prefix="jdispatch-") as folder:
            source, output = self.code, Path(folder, "kernel.so")
            search = []
            if isinstance(source, str):
                source = Path(folder, f"kernel{self.language.suffix}")
                source.write_text(str(self.code), encoding="utf-8")
                search = ["-I", os.curdir]
            command = [
                *compiler, "-O3", "-std=c++17", "-shared", "-isystem", jax.ffi.include_dir(),
                *(self.language.host_prefix + option for option in host),
                *search, str(source), "-o", str(output), *self.flags,
            ]  # fmt: skip
            run = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if run.returncode:
                said = (run.stdout + run.stderr).replace(folder + os.sep, "").rstrip()
                raise RegistrationError(f"{label} does not compile:\n{said}")
            return output.read_bytes()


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
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RegistrationError(f"{label} can't be loaded: {error}") from None
