"""Caches whole programs, the modules that a top-level `jax.jit` compiles, on any backend.

`hooks` intercepts JAX's lowering and compilation. `program` defers lowering if `digests` can
identify the module without it, and `requests` then loads the executable or has JAX compile it. This
file must not import JAX.
"""
