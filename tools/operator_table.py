"""Writes the table in docs/operators.md from the registered lowerings and ONNX's schemas."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import onnx

from onnx2cudnn._importer.loading.schemas import NEWEST_OPSET
from onnx2cudnn._importer.lowerings.registry import LOWERINGS

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def _rows() -> Iterator[str]:
    for (domain, name), (newest, *_) in sorted(LOWERINGS.items()):
        choices = "; ".join(
            f"`{p.name}`: {', '.join(str(x) for x in get_args(p.annotation) if x != '')}"
            for p in newest.parameters.values()
            if get_origin(p.annotation) is Literal and get_args(p.annotation) != ("",)
        )
        numbers = ", ".join(f"`{name}`" for name in newest.inputs_read_as_numbers)
        yield f"| {'.'.join(filter(None, (domain, name)))} | {numbers} | {choices} |"


def table() -> str:
    expanded, missing = [], []
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain and ("", schema.name) not in LOWERINGS:
            defined = schema.has_function or schema.has_context_dependent_function
            (expanded if defined else missing).append(schema.name)
    lines = [
        "| Operator | Inputs read as numbers | Attribute values accepted |",
        "|---|---|---|",
        *_rows(),
        "",
        f"Expanded from ONNX's own definition: {', '.join(expanded)}.",
        "",
        f"Not supported: {', '.join(missing)}.",
    ]
    return "\n".join(lines) + "\n"


def knows_every_operator() -> bool:
    return onnx.defs.onnx_opset_version() == NEWEST_OPSET


def current_page() -> str:
    return _TABLE.sub(lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    if not knows_every_operator():
        raise SystemExit(f"error: install the onnx release whose newest opset is {NEWEST_OPSET}")
    PAGE.write_text(current_page())
