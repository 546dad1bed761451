"""How a program is cut into tiles, and whether compiling it pays."""
