"""Which partitions write what each one reads, also from one segment to another."""

from __future__ import annotations

from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.segment import CachePlace, Incoming
from onnx2cudnn._report.run import HostStep, Run
from onnx2cudnn._report.stretch import Stretch


class Flow:
    """Partitions are given by `id`. Segments pass values on by their names in the model."""

    def __init__(self, run: Run) -> None:
        self.reads: list[list[int]] = []  # by partition
        self._writers: dict[tuple[Stretch, Value], list[int]] = {}  # of stored values
        self._named: dict[str, list[int]] = {}
        self._host: list[int] = []  # its latest step, which feeds a loop's body
        self._answers: dict[str, list[int]] = {}  # by node: the host's step that gives it numbers
        self._fed = {*run.nodes.main.inputs}
        asked: list[int] = []
        for part in run.parts:
            if isinstance(part, Stretch):
                asked = self._follow(part)
            else:
                self._follow_host(part, asked)

    def writers(self, stretch: Stretch, x: Value) -> list[int]:
        return sorted({i for part in x.parts for i in self._writers.get((stretch, part), ())})

    def _follow(self, stretch: Stretch) -> list[int]:
        """Gives the writers of what the host is asked to read after it."""
        program, segment = stretch.program, stretch.variant.segment
        for x, source in zip(program.inputs, segment.sources, strict=True):
            if isinstance(source, Incoming):
                self._writers[stretch, x] = self._of_name(source.name)
        for number, step in enumerate(program.steps, stretch.first_id):
            read = {i for x in step.partition.inputs for i in self.writers(stretch, x)}
            origins = (name for node in step.partition.nodes for name in node.origins)
            read.update(i for name in origins for i in self._answers.pop(name, ()))
            self.reads.append(sorted(read))
            self._writers |= {(stretch, y): [number] for y in step.partition.outputs}

        def of_place(place: object) -> list[int]:
            if isinstance(place, list):
                return sorted({i for each in place for i in of_place(each)})
            if isinstance(place, Incoming):
                return self._of_name(place.name)
            at = place.position if isinstance(place, CachePlace) else place
            return self.writers(stretch, program.outputs[at]) if isinstance(at, int) else []

        asked = of_place([*segment.questions.values()])
        self._named |= {name: of_place(place) for name, place in segment.live.items()}
        return asked

    def _follow_host(self, step: HostStep, asked: list[int]) -> None:
        number = len(self.reads)
        if step.after.question:
            self.reads.append(asked)
            self._answers[step.question.path[-1].name] = [number]
            return
        node = step.question.path[-1]
        self.reads.append(sorted({i for name in node.reads for i in self._named.get(name, ())}))
        self._host = [number]
        self._named |= {name: [number] for name in node.outputs}

    def _of_name(self, name: str) -> list[int]:
        return self._named.get(name, [] if name in self._fed else self._host)
