"""From ONNX to graphs of primitives. No protobuf gets past this package."""
