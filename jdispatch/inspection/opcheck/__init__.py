"""Checks an operator against its own promises."""

from jdispatch.inspection.opcheck.checking import opcheck

__all__ = ["opcheck"]
