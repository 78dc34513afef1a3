"""The GPU: libraries, streams, memory, NVRTC and timing."""
