"""A compiled program as data: kernels, library calls and offsets. It needs no compiler."""
