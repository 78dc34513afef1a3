"""Checks a `ModelProto`, and turns it into a `Model`."""
