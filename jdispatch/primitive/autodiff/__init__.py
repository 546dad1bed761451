"""An operator's derivatives."""
