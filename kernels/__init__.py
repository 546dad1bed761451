"""The operator libraries that ship with jdispatch, each loaded when its namespace is first used."""

import importlib.machinery
import importlib.util
import os
import sys

# Python run from a checkout finds this folder when transformers imports Hugging Face's `kernels`.
if __name__ == "kernels":
    _checkout = os.path.dirname(os.path.realpath(__path__[0]))
    _elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != _checkout]
    if (_spec := importlib.machinery.PathFinder.find_spec(__name__, _elsewhere)) and _spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
