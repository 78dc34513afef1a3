"""What commands print: results on standard output, and all else on standard error."""

import json
import re
from typing import Any

import click

from onnx2cudnn._util.printable import printable


def notice(text: str) -> None:
    """A message's own later lines are indented, so any other line break came with a name."""
    click.echo("\n".join(map(printable, re.split(r"\n(?=  )", text))), err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))
