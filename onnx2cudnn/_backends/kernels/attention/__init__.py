"""Fused attention, and the kernels that feed it."""
