"""From a tiled program to machine code. Importing its modules imports llvmlite."""
