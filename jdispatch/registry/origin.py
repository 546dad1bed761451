"""Where in the user's code a registration was made."""

import dataclasses
import sys
import types


@dataclasses.dataclass(frozen=True)
class Origin:
    module: str
    file: str
    line: int
    code: types.CodeType = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of_caller(cls) -> "Origin":
        """The innermost running line that is not jdispatch's own."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("jdispatch."):
            frame = frame.f_back
        code = frame.f_code
        return cls(frame.f_globals.get("__name__", ""), code.co_filename, frame.f_lineno, code)

    def same_place(self, other: "Origin") -> bool:
        """Whether this is `other` run again: the same line, a reloaded module or a notebook cell."""
        compiled_again = self.code is not other.code and (
            self.code.co_qualname == other.code.co_qualname
        )
        return self == other or (self.module == other.module and compiled_again)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
