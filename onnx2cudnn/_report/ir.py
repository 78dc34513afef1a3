"""The IR of a run after any stage, as text."""

from __future__ import annotations

from onnx2cudnn._compile.pipeline import compile_segment, graph_after
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.options import Stage
from onnx2cudnn._ir.text import graph_text
from onnx2cudnn._plan.program import Program
from onnx2cudnn._runtime.dry_run import RunPath
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.printable import printable


def ir_text(engine: Engine, run_path: RunPath, stage: Stage, origins: bool = True) -> str:
    """With several segments, each has a heading. `origins` names each line's ONNX nodes."""
    sections = []
    for number, (entry, variant) in enumerate(run_path.variants.items()):
        assert variant.program
        if stage == "program":
            text = _program_text(variant.program, origins)
        else:
            text = _segment_text(engine, variant, stage, origins)
        if len(run_path.variants) > 1:
            nodes = entry.block.nodes[variant.segment.end :]
            ending = f"up to {printable(nodes[0].name)}" if nodes else "to the end of its graph"
            text = f"segment {number}, {ending}\n{text}"
        sections.append(text)
    return "\n\n".join(sections)


def _segment_text(engine: Engine, variant: Variant, stage: Stage, origins: bool) -> str:
    symbolic = variant.template
    entry, scope = (symbolic.entry, symbolic.scope) if symbolic else (variant.entry, None)
    setting = engine.model.pool, engine.options, engine.backends, scope
    if stage != "partition":
        return graph_text(graph_after(stage, entry, *setting), origins=origins)
    template = compile_segment(entry, *setting)
    groups = [(f"{each.kind} partition", each.nodes) for each in template.partitions]
    return graph_text(template.graph, groups, origins=origins)


def _program_text(program: Program, origins: bool) -> str:
    groups = [(f"on {step.backend}", step.partition.nodes) for step in program.steps]
    places = {x: f"at {n}" for x, n in program.memory.offsets.items() if isinstance(x, Value)}
    text = graph_text(Graph(program.inputs, program.outputs), groups, places, origins)
    return f"{text}\narena {program.memory.arena_bytes} bytes"
