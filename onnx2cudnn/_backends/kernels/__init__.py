"""Kernels generated for a partition, and compiled with NVRTC."""
