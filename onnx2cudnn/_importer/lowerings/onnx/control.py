"""Branches, which are traced in place, and loops, which the host may drive."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.onnx.batched_loops import batched_loop
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.model import Block, Item
from onnx2cudnn._importer.tracing.tracer import HostDriven, Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._util.errors import Error, UnsupportedError


@lowers("If")
def branch(
    b: Tracer, condition: int, *, then_branch: Block, else_branch: Block
) -> tuple[Item, ...]:
    return b.inline(then_branch if condition else else_branch, ())


@lowers("Loop")
def loop(b: Tracer, *inputs: Item, body: Block) -> tuple[Value, ...]:
    try:
        return batched_loop(b, inputs, body)
    except (Error, ValueError, IndexError):  # if a trip is at fault, the host meets that again
        raise HostDriven from None


@lowers("Scan")
def scan(
    b: Tracer,
    *inputs: Item,
    body: Block,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Value:
    raise UnsupportedError("a loop cannot be part of the expansion of another op")
