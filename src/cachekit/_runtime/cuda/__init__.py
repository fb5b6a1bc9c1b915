"""The native boundary on NVIDIA GPUs."""
