"""KServe's v2 protocol over HTTP, with Triton's binary tensors."""
