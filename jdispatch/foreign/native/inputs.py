"""The files that a build of C++ or CUDA reads."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

_WORD_OF_A_RULE = re.compile(r"(?:\\[ #]|\S)+")


def included(command: Sequence[str]) -> list[Path] | None:
    """Each source and header that the compiler would read, by its own account, if it gives one."""
    run = subprocess.run([*command, "-M"], capture_output=True)
    words = _WORD_OF_A_RULE.findall(os.fsdecode(run.stdout).replace("\\\n", " "))
    names = [re.sub(r"\\([ #])", r"\1", w).replace("$$", "$") for w in words if w[-1] != ":"]
    files = [Path(name) for name in dict.fromkeys(names) if not name.endswith(".o")]
    return files if not run.returncode and files and all(map(Path.is_file, files)) else None


def linked(compiler: Sequence[str], flags: Sequence[str]) -> list[Path]:
    """The files that the flags name, and each static library that a `-l` may mean."""
    words = list(_words([*compiler[1:], *flags]))
    files = [Path(word.removeprefix("@")) for word in words]
    folders = [*_values("-L", words), *os.environ.get("LIBRARY_PATH", "").split(os.pathsep)]
    for library in _values("-l", words):
        name = library[1:] if library.startswith(":") else f"lib{library}.a"
        run = subprocess.run([*compiler, f"-print-file-name={name}"], capture_output=True)
        files += [Path(folder, name) for folder in (*folders, "/usr/local/lib")]
        files.append(Path(os.fsdecode(run.stdout).strip()))
    return list(filter(os.path.isfile, files))


def _words(flags: Sequence[str]) -> Iterator[str]:
    """The flags, with those for the linker and those in `@file` spelled out."""
    for flag in flags:
        yield from flag.split(",") if flag.startswith("-Wl,") else [flag]
        if flag.startswith("@") and os.path.isfile(flag[1:]):
            yield from _words(shlex.split(Path(flag[1:]).read_text()))


def _values(option: str, words: list[str]) -> list[str]:
    """Those given as `-Lvalue` or as `-L value`."""
    pairs = zip(words, [*words[1:], ""])
    return [word.removeprefix(option) or after for word, after in pairs if word.startswith(option)]
