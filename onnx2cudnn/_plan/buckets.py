"""Decides how each partition of a symbolic template serves a bucket of sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.effort import GENERIC, Effort
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.ranking import Priority
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import Box
from onnx2cudnn._ir.options import Options
from onnx2cudnn._plan.choice import Choice, Step
from onnx2cudnn._plan.prefix import at_capacity

_CUT = "ends here: what follows needs true sizes, or a layout that the product cannot write"
_FEWEST_TUNED_BYTES = 2 << 20  # that a sized kernel moves, below which its variants differ little


class BucketPartition(NamedTuple):
    """A partition, and the one that it is `compiled_as` in order to serve a bucket.

    That is either static, at the bucket's capacity, or "sized": it reads its sizes at run time.
    """

    partition: Partition
    compiled_as: Partition

    @property
    def is_sized(self) -> bool:
        return self.compiled_as.bucket is not None

    def effort(self, programs: Effort) -> Effort:
        """For its own plans, given that of its program."""
        partition, bucket = self.compiled_as, self.compiled_as.bucket
        if not bucket:
            return programs
        # A decoder has many buckets, and a step spends little time in what they would tune.
        if bucket.scope.coarse or bucket.example.of(partition.moved_bytes) < _FEWEST_TUNED_BYTES:
            return GENERIC
        return dataclasses.replace(programs, specialise=False)

    def steps(self, choice: Choice) -> list[Step]:
        if self.compiled_as is self.partition:
            return choice.steps(self.partition)
        told = dataclasses.replace(self.partition, live=self.compiled_as.live)
        return choice.steps(told, "sized" if self.is_sized else "prefix")


class Capacities:
    """`at_capacity` for one bucket, worked out once for all of a model's equal layers."""

    def __init__(self, bucket: Box) -> None:
        self.bucket = bucket
        self._known: dict[Hashable, Partition | None] = {}

    def of(self, partition: Partition) -> Partition | None:
        if not partition.is_symbolic:
            return partition
        if (key := partition.placement) not in self._known:
            self._known[key] = at_capacity(partition, self.bucket)
        return self._known[key]


def services(
    partition: Partition, capacities: Capacities, target: Target, options: Options, effort: Effort
) -> Iterator[BucketPartition]:
    anchor, bucket = partition.anchor, capacities.bucket

    def sized(piece: Partition) -> BucketPartition:
        compiled_as = dataclasses.replace(piece, bucket=bucket, is_prepared=effort.specialise)
        return BucketPartition(piece, compiled_as)

    def on_tensor_cores(piece: Partition) -> BucketPartition | None:
        if static := capacities.of(piece):
            return BucketPartition(piece, static)
        if options.prefer == "cudnn":
            return None
        request = Request((served := sized(piece)).compiled_as, target, options, GENERIC)
        return served if rank(request).candidates[0].priority < Priority.FALLBACK else None

    if not partition.is_symbolic:
        yield BucketPartition(partition, partition)
    elif partition.group:
        yield sized(partition)
    elif anchor and isinstance(anchor.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
        yield from _product(partition, on_tensor_cores, sized)
    elif options.prefer == "cudnn" and (static := capacities.of(partition)):
        takes_it = rank(Request(static, target, options, GENERIC)).candidates[0].is_whole_cudnn
        yield BucketPartition(partition, static) if takes_it else sized(partition)
    else:
        yield sized(partition)


def _product(
    partition: Partition,
    on_tensor_cores: Callable[[Partition], BucketPartition | None],
    sized: Callable[[Partition], BucketPartition],
) -> Iterator[BucketPartition]:
    """The anchor with as much of its epilogue as a quick kernel takes, and then the rest."""
    if whole := on_tensor_cores(partition):
        yield whole
        return
    for length in reversed(range(1, len(partition.nodes))):
        head, rest = partition.split(length, _CUT)
        if len(head.outputs) == 1 and (first := on_tensor_cores(head)):
            yield from (first, sized(rest))
            return
    yield sized(partition)
