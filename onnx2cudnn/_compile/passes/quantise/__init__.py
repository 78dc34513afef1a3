"""Canonicalises quantised ops to QDQ, and moves products onto 8-bit operands."""
