"""From a jaxpr to a `Program`, by way of StableHLO."""
