"""What all machine code that jdispatch generates shares. It needs llvmlite, not Numba."""
