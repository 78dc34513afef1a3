"""The parts of a run, numbered as the report lists them: its programs, and the host's steps."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._plan.choice import Step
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
    """Each part is listed once, however often a loop comes back to it, and at its largest."""

    def __init__(self, run_path: RunPath, shown: Step | None = None) -> None:
        """The step that is to be `shown` has its own program listed, in place of a larger one."""

        def rank(variant: Variant) -> tuple[bool, int]:
            assert variant.program
            return shown in variant.program.steps, variant.linked.arena_bytes

        self.variants = list(run_path.variants.values())
        self.nodes = ModelGraph(self.variants[0].entry.block)
        self.parts: list[Stretch | HostStep] = []
        stopped, problem = run_path.dead_end or (None, None)
        distinct: dict[object, Variant] = {}
        for variant in self.variants:
            place = _place(variant)
            distinct[place] = max(variant, distinct.get(place, variant), key=rank)
        count, asked = 0, set()
        for variant in distinct.values():
            self.parts.append(stretch := Stretch(variant, self.nodes, count))
            count += len(stretch.program.steps)
            if question := stretch.question or _driven(variant):
                dead_end = problem if stopped and _place(stopped) == _place(variant) else None
                if (key := (*question.path, len(variant.segment.answers), dead_end)) not in asked:
                    asked.add(key)
                    self.parts.append(HostStep(stretch, question, dead_end))
                    count += 1

    @property
    def stretches(self) -> list[Stretch]:
        return [part for part in self.parts if isinstance(part, Stretch)]


def _place(variant: Variant) -> object:
    block, position, _, answers, _ = variant.entry
    return block, position, len(answers)


def _driven(variant: Variant) -> Question | None:
    following = variant.entry.block.nodes[variant.segment.end :][:1]
    return Question(following) if following and following[0].is_host_driven else None
