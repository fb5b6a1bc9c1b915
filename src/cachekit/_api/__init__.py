"""The public entry points, which turn a Python call into a jaxpr and bind it."""
