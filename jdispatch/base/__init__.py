"""What every layer may use: JAX's private parts, tables, the cache folder and tracebacks."""
