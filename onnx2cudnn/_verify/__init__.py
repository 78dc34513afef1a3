"""Compares a model with a reference, finds where it goes wrong, and looks for a remedy."""
