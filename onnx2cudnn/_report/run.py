"""The parts of a run, numbered as the report lists them: its programs, and the host's steps."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._plan.program import Program
from onnx2cudnn._report.graph import ModelGraph
from onnx2cudnn._report.nodes import Question
from onnx2cudnn._report.stretch import Stretch
from onnx2cudnn._runtime.dry_run import RunPath
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import Error


class HostStep(NamedTuple):
    """What the host does `after` a program: it answers a question, or drives a node."""

    after: Stretch
    question: Question
    dead_end: Error | None


class Run:
    """Each part is listed once, however often a loop comes back to it."""

    def __init__(self, run_path: RunPath) -> None:
        self.variants = list(run_path.variants.values())
        self.nodes = ModelGraph(self.variants[0].entry.block)
        self.parts: list[Stretch | HostStep] = []
        stopped, problem = run_path.dead_end or (None, None)
        distinct: dict[Program | None, Variant] = {}
        for variant in self.variants:
            distinct.setdefault(variant.program, variant)
        count, asked = 0, set()
        for program, variant in distinct.items():
            self.parts.append(stretch := Stretch(variant, self.nodes, count))
            count += len(stretch.program.steps)
            if question := stretch.question or _driven(variant):
                dead_end = problem if stopped and stopped.program is program else None
                if (key := (*question.path, len(variant.segment.answers), dead_end)) not in asked:
                    asked.add(key)
                    self.parts.append(HostStep(stretch, question, dead_end))
                    count += 1

    @property
    def stretches(self) -> list[Stretch]:
        return [part for part in self.parts if isinstance(part, Stretch)]


def _driven(variant: Variant) -> Question | None:
    following = variant.entry.block.nodes[variant.segment.end :][:1]
    return Question(following) if following and following[0].is_host_driven else None
