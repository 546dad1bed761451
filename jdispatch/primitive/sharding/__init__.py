"""An operator on several devices."""
