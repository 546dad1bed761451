"""Max pooling in one to three dimensions."""

from . import definition, interface  # noqa: F401
