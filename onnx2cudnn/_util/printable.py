"""Makes a model's names safe to show."""


def printable(text: str) -> str:
    """Escapes what a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
