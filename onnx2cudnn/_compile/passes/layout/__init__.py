"""Pads tensors for tensor cores, and decides how each value is stored."""
