"""Elementary functions as LLVM instructions, for floats, doubles and vectors of either.

Each is `fn(builder, x)` or `fn(builder, x, y)`. A scalar form has no call, loop or table in it, so
LLVM can vectorize a loop around it. None relies on fused multiply-adds. As on XLA's threads, a
denormal argument or result may count as zero.
"""

from jdispatch.foreign.llvm.math.exponential import erf, exp, expm1, log, log1p, pow, tanh
from jdispatch.foreign.llvm.math.trigonometric import atan2, cos, sin

__all__ = ["atan2", "cos", "erf", "exp", "expm1", "log", "log1p", "pow", "sin", "tanh"]
