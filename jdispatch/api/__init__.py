"""The objects that users hold: operators, namespaces, libraries, classes and scopes."""
