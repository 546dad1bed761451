"""Races the shipped operators against stock JAX, PyTorch, NumPy and SciPy.

Each module here whose name starts with a namespace, as `array_scans` does, has
`def cases() -> Iterator[Case]`.
"""
