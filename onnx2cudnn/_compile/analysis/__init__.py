"""Facts about a graph's values, which passes and the batcher act on. Nothing here rewrites."""
