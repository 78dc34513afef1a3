"""Joins single requests into batches."""
