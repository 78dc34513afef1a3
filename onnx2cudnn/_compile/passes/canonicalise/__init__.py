"""Gives equivalent spellings one form, and removes the copies between layers."""
