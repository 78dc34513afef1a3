"""The graph of typed primitives that every stage works on."""
