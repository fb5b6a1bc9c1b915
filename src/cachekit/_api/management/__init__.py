"""`Cache`, and those of its operations that import JAX."""
