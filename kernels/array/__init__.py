"""`array::`: sorting, selection, searching and scans, with CPU kernels that outrun XLA's."""

from . import scanning, searching, selection, sorting

__all__ = ["scanning", "searching", "selection", "sorting"]
