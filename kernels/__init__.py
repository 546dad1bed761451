"""The operator libraries that ship with jdispatch, each loaded when its namespace is first used."""
