"""The programs in a compiled model, which run with no compiler."""
