"""Tools that look into a function or an operator: `opcheck`, `explain`, `cost` and `autotune`."""
