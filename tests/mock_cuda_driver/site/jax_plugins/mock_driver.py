"""JAX calls `initialize` when it looks for plugins, just before it starts its backends."""

from jax._src import hardware_utils


def initialize():
    # JAX skips CUDA on a machine that has no device file for a GPU.
    hardware_utils.has_visible_nvidia_gpu = lambda: True
