"""The public objects: sessions, their states, and compiled models."""
