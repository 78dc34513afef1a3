"""Makes programs of templates: one for exact sizes, or one for each bucket of symbolic ones."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx2cudnn._backends.candidates import why_not_fused
from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._backends.family import NEEDS_EXACT_SIZES, Request
from onnx2cudnn._compile.generalise import SymbolicTemplate
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.pipeline import Template
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.dims import Box
from onnx2cudnn._ir.options import Options
from onnx2cudnn._plan.buckets import BucketPartition, Capacities, services
from onnx2cudnn._plan.choice import Choice
from onnx2cudnn._plan.linking import link
from onnx2cudnn._plan.program import Program
from onnx2cudnn._plan.selection import Selector, predict
from onnx2cudnn._plan.work import Work, finish
from onnx2cudnn._program.domain import MOST_BUCKETS
from onnx2cudnn._program.linked import LinkedProgram


class Built(NamedTuple):
    effort: Effort
    program: Program
    linked: LinkedProgram


class Planner:
    """With no `selector`, candidates are chosen by rule."""

    def __init__(self, selector: Selector | None, target: Target, options: Options) -> None:
        self._selector, self._target, self._options = selector, target, options
        self._buckets: WeakKeyDictionary[SymbolicTemplate, OrderedDict[Hashable, Built]] = (
            WeakKeyDictionary()
        )
        self._ahead: dict[Hashable, list[BucketPartition]] = {}  # until their buckets are built

    def exact(self, template: Template, effort: Effort) -> Work[Built]:
        return self._built(template, self._services(template, None, effort), effort, None)

    def bucket(self, symbolic: SymbolicTemplate, bucket: Box, effort: Effort) -> Built:
        """One that is at hand will do, unless it is generic and `effort` is more."""
        cached, key = self._buckets.setdefault(symbolic, OrderedDict()), symbolic.key_of(bucket)
        if key not in cached or (effort.specialise and not cached[key].effort.specialise):
            served = self._ahead.pop((symbolic, key, effort), None)
            served = served or self._services(symbolic.compiled, bucket, effort)
            cached[key] = finish(self._built(symbolic.compiled, served, effort, bucket))
            if len(cached) > MOST_BUCKETS:
                cached.popitem(last=False)
        cached.move_to_end(key)
        return cached[key]

    def buckets(self) -> Iterator[tuple[SymbolicTemplate, Hashable, Built]]:
        for symbolic, cached in self._buckets.items():
            yield from ((symbolic, key, built) for key, built in cached.items())

    def choose_ahead(self, buckets: Iterable[tuple[SymbolicTemplate, Box]], effort: Effort) -> None:
        """Builds the plans of many buckets side by side, for `bucket` to find later."""
        if self._selector:
            ahead = self._ahead = {}
            for symbolic, box in buckets:
                if (key := (symbolic, symbolic.key_of(box), effort)) not in ahead:
                    ahead[key] = self._services(symbolic.compiled, box, effort)
            every = [service for served in ahead.values() for service in served]
            finish(self._choices(every, effort.among_buckets()))

    def _services(
        self, template: Template, bucket: Box | None, effort: Effort
    ) -> list[BucketPartition]:
        """How each partition runs, or the proposed group that replaces it."""
        target, options = self._target, self._options
        capacities = bucket and Capacities(bucket)
        replaced: dict[Partition, list[BucketPartition]] = {}
        explained: dict[Partition, Partition] = {}
        for group, members in template.proposals.items():
            static = capacities.of(group) if capacities else group
            built = static or replace(group, bucket=bucket, is_prepared=effort.specialise)
            why = why_not_fused(Request(built, target, options, effort))
            if why := why or (None if static or effort.specialise else NEEDS_EXACT_SIZES.reason):
                reason = f"ends here: one {group.kind} could take what follows, but {why}"
                explained[members[-2]] = replace(members[-2], reason=reason)
            else:
                replaced |= {member: [] for member in members}
                replaced[members[-1]] = [BucketPartition(group, built)]
        served = []
        for partition in (explained.get(each, each) for each in template.partitions):
            if partition in replaced:
                served += replaced[partition]
            elif capacities:
                served += services(partition, capacities, target, options, effort)
            else:
                served.append(BucketPartition(partition, partition))
        return served

    def _built(
        self,
        template: Template,
        served: Sequence[BucketPartition],
        effort: Effort,
        bucket: Box | None,
    ) -> Work[Built]:
        choices = yield from self._choices(served, effort)
        steps = [step for service in served for step in service.steps(choices[service.compiled_as])]
        program = Program.of(template.graph.inputs, steps, template.graph.outputs, bucket)
        return Built(effort, program, link(program, self._target))

    def _choices(
        self, served: Sequence[BucketPartition], effort: Effort
    ) -> Work[dict[Partition, Choice]]:
        setting = self._target, self._options
        requests = [Request(each.compiled_as, *setting, each.effort(effort)) for each in served]
        chosen = (
            (yield from self._selector.select(requests)) if self._selector else predict(requests)
        )
        return {each.partition: choice for each, choice in zip(requests, chosen, strict=True)}

    def clear(self) -> None:
        self._buckets.clear()
        self._ahead.clear()
        if self._selector:
            self._selector.clear()
