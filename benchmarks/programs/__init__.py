"""Whole programs, written as the users of JAX's libraries write them.

Each module is named after the library that it needs. A program returns a function and
its arguments, and knows nothing of the dispatcher. If it has `compared`, that picks the part of the
results that must agree.
"""
