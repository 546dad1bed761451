"""Where in the user's code a registration was made."""

import dataclasses
import linecache
import os
import sys
import types

from jdispatch.base import ipython


@dataclasses.dataclass(frozen=True)
class Origin:
    module: str
    file: str
    line: int
    code: types.CodeType = dataclasses.field(compare=False, repr=False)
    spec: object = dataclasses.field(compare=False, repr=False)
    """The module's `__spec__`, which each import or reload makes anew."""
    is_import: bool = dataclasses.field(compare=False, repr=False)
    """Whether the module was being imported."""

    @classmethod
    def of_caller(cls) -> "Origin":
        """The innermost running line that is not jdispatch's own."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("jdispatch."):
            frame = frame.f_back
        scope, code = frame.f_globals, frame.f_code
        module, spec = scope.get("__name__", ""), scope.get("__spec__")
        return cls(
            module,
            code.co_filename,
            frame.f_lineno,
            code,
            spec,
            getattr(spec, "_initializing", False),
        )

    def same_place(self, other: "Origin") -> bool:
        """Whether this is `other` run again: the same line, a reloaded module or a cell."""
        compiled_again = self.code is not other.code and (
            self.code.co_qualname == other.code.co_qualname
        )
        return self == other or (self.module == other.module and compiled_again)

    def is_reloaded_at(self, running: "Origin") -> bool:
        """Whether this line ran in an import of the module that `running` is importing again."""
        is_same_module = (self.module, self.file) == (running.module, running.file)
        return is_same_module and self.spec is not running.spec and self.code.co_name == "<module>"

    def is_repeated_after(self, running: "Origin") -> bool:
        """Whether the notebook cell that is at `running` has a line like this one further down."""
        if not (self.cell and running.cell):
            return False
        rest = linecache.getlines(running.file)[running.line :]
        return linecache.getline(self.file, self.line) in rest

    @property
    def cell(self) -> str | None:
        """The notebook's name for the cell, such as `In[3]`."""
        return ipython.cell_name(self.file)

    @property
    def brief(self) -> str:
        """As `str`, without the file's folder."""
        return f"{self.cell or os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.cell or self.file}:{self.line}"
