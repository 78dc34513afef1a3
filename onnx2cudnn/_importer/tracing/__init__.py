"""Lowers a model's nodes to primitives, one segment at a time."""
