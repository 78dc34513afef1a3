"""Analyses of the ONNX graph itself, which need no input shapes."""
