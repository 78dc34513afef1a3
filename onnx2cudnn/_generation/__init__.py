"""Generates tokens for many callers at once, from a plain ONNX decoder."""
