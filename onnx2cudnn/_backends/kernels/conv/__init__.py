"""Convolutions that a general GEMM suits badly."""
