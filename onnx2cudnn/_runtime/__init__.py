"""Memory planning, and running programs on a GPU or in NumPy."""
