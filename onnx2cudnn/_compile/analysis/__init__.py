"""Analyses of the traced IR, which change nothing in it."""
