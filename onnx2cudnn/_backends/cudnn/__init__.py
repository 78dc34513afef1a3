"""Partitions as cuDNN graphs."""
