"""The partition report."""
