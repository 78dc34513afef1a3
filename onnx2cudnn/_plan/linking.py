"""Links a program: gives each operand of each step its place in a buffer."""

from __future__ import annotations

import itertools

from onnx2cudnn._device.target import Target
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.caches import Cache, grows_in_place
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import INT64, TensorType
from onnx2cudnn._plan.barriers import steps_behind_barriers
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.direction import reversed_steps
from onnx2cudnn._plan.memory import Buffer, stored_bytes
from onnx2cudnn._plan.program import Program
from onnx2cudnn._program.launch import WHOLE
from onnx2cudnn._program.linked import CacheUse, Call, LinkedProgram, Location
from onnx2cudnn._program.size_table import map_offset

# No two buffers have the same number, even in programs that take turns in one arena.
_tensor_numbers = itertools.count()


def link(program: Program, target: Target) -> LinkedProgram:
    memory, turned = program.memory, reversed_steps(program, target)
    behind_barriers = steps_behind_barriers(program.steps)
    buffers: dict[Buffer, Location] = {
        buffer: Location(base, 0, lifetime.nbytes, next(_tensor_numbers))
        for base, (buffer, lifetime) in enumerate(memory.lifetimes.items())
    }
    offsets = [memory.offsets[buffer] for buffer in buffers]
    no_workspace = Location(len(offsets), 0, 0, next(_tensor_numbers))
    offsets.append(0)
    grown = {y.source: y for y in program.outputs if grows_in_place(y)}
    caches = []
    for position, x in enumerate(program.inputs):
        if isinstance(x, Cache):
            y = grown.get(x, x)
            buffers[x] = buffers[y] = Location(len(offsets), 0, 0, WHOLE)
            caches.append(CacheUse(position, len(offsets), stored_bytes(y, program.bucket)))
            offsets.append(0)
    returned = [y for y in program.outputs if not grows_in_place(y)]
    weights: dict[tuple[Constant, Layout], Location] = {}
    sized_maps: list[tuple[Location, TensorMap]] = []
    size_table = buffers[program.size_table] if program.size_table else None

    def locate(x: Value, restaged: Layout | None = None, is_sized: bool = False) -> Location:
        if not isinstance(x, Weight):
            root = locate(x.root) if isinstance(x.root, Weight) else buffers[x.buffer]
            if isinstance(offset := x.layout.offset, Dim):
                # A sized kernel adds it itself. A static plan serves only where it is settled.
                assert program.bucket
                offset = 0 if is_sized else int(program.bucket.settled(offset))
            return root._replace(lead=offset * x.layout.dtype.itemsize) if offset else root
        weight = x.constant, restaged or x.layout
        if weight not in weights:
            nbytes = Weight(*weight).nbytes
            base = len(offsets) + len(weights)
            weights[weight] = Location(base, 0, nbytes, next(_tensor_numbers))
        return weights[weight]

    def locate_count(count: Value | int) -> Location:
        if isinstance(count, Value):
            return locate(count)
        assert size_table and isinstance(count, Dim)
        return size_table._replace(lead=count.slot() * INT64.itemsize)  # its low half

    def call(step: Step) -> Call:
        partition, plan = step.partition, step.plan
        node = partition.anchor or partition.nodes[0]
        is_sized = step.serves == "sized"
        reads = [locate(x, plan.restaged.get(i), is_sized) for i, x in enumerate(partition.inputs)]
        writes, first_map = [locate(y, None, is_sized) for y in partition.outputs], len(sized_maps)
        sized_maps.extend(((reads + writes)[at], each) for at, each in plan.sized_maps)
        return Call(
            title=" ".join((node.op.name, *node.origins[:1])),
            plan=plan,
            reads=tuple(reads),
            writes=tuple(writes),
            workspace=buffers.get(step, no_workspace),
            backwards=step in turned,
            sizes=size_table if is_sized else None,
            barrier=step in behind_barriers,
            live=partition.live and locate_count(partition.live.number),
            map_offset=map_offset(len(program.table_sizes), first_map),
        )

    fed = [x for x in program.inputs if not isinstance(x, Cache)]
    # A plan for a bucket's capacity would run past a tensor's end, and a map holds one address.
    fixed = (x for x in program.steps if x.serves == "prefix" or x.plan.sized_maps)
    in_arena = {x.buffer for step in fixed for x in step.partition.operands}
    return LinkedProgram(
        calls=[*map(call, program.steps)],
        inputs=[*map(locate, fed)],
        outputs=[*map(locate, returned)],
        output_types=[*map(_stored_type, returned)],
        offsets=offsets,
        weights=list(weights),
        arena_bytes=memory.arena_bytes,
        serves_bucket=program.bucket is not None,
        size_table=size_table,
        table_sizes=program.table_sizes,
        sized_maps=sized_maps,
        adjacent_bytes=memory.adjacent_bytes,
        caches=caches,
        appended={i: _stored_type(y) for i, y in enumerate(program.outputs) if grows_in_place(y)},
        replaceable=[_fills_its_buffer(x) and x.buffer not in in_arena for x in (*fed, *returned)],
    )


def _fills_its_buffer(x: Value) -> bool:
    return not isinstance(x.root, Weight) and x.size == x.buffer.size


def _stored_type(y: Value) -> TensorType:
    return TensorType(y.layout.dtype, y.shape)
