"""Reads ONNX files and their tensors, external data too."""
