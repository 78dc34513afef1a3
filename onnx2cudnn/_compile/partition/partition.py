"""A set of nodes that runs as one step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.declined import NotEightBit
from onnx2cudnn._ir.dims import Box, is_symbolic
from onnx2cudnn._ir.graph import Kept, Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import NARROW_FLOATS, Shape, TensorType

# The group of an anchor whose kernel also computes some neighbours. It keeps the anchor's kind.
INLINED = "inlined"


class LiveRows(NamedTuple):
    """Of the `total` rows that lie outermost in a partition's results, only a `number` are read.

    That is a symbolic size, or a tensor that starts with it. Computing the others does no harm.
    """

    number: Value | int
    total: int


@dataclass(frozen=True, eq=False)
class Partition:
    """One anchor op with the pointwise ops around it, pointwise ops alone, or a `group` of such.

    `outputs` are the values that it stores, and `reason` says why it ends where it does. One that
    has a `bucket` runs as a kernel that reads its symbolic sizes from a table.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    reason: str
    bucket: Box | None = None
    group: str | None = None  # the kind that its family gives it
    live: LiveRows | None = None
    is_prepared: bool = False  # whether its bucket is worth tuning, and the fixed sizes built in
    is_capacity: bool = False  # whether it stands for a bucket, beside others with other rows

    @cached_property
    def anchors(self) -> list[Node]:
        return [n for n in self.nodes if not isinstance(n.op, ops.Elementwise | ops.View)]

    @cached_property
    def anchor(self) -> Node | None:
        """Its one op that is not pointwise. A group has several, and this is the last."""
        return self.anchors[-1] if self.anchors else None

    @property
    def kind(self) -> str:
        op = (self.anchor or self.nodes[0]).op
        if self.group and self.group != INLINED:
            return self.group
        return op.name if op.kind == "norm" else op.kind

    @cached_property
    def prologue(self) -> tuple[Node, ...]:
        return self.nodes[: self.nodes.index(self.anchor)] if self.anchor else ()

    @cached_property
    def epilogue(self) -> tuple[Node, ...]:
        return self.nodes[len(self.prologue) + 1 :] if self.anchor else self.nodes

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """What it reads from memory. Scalar constants are part of its code instead."""
        inside = set(self.nodes)
        read = (x for node in self.nodes for x in node.inputs if x.node not in inside)
        return tuple(dict.fromkeys(x for x in read if not isinstance(x, Constant)))

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs + self.outputs

    @property
    def epilogue_operands(self) -> list[Value]:
        """What the epilogue reads from memory, and the outputs."""
        used = {x for node in self.epilogue for x in node.inputs}.union(self.outputs)
        return [x for x in self.operands if x in used]

    @property
    def lengths(self) -> dict[Value, int]:
        """Attention's sequence lengths, each with its greatest value. cuDNN does not check them."""
        anchor = self.anchor
        if not (anchor and isinstance(anchor.op, ops.Attention)):
            return {}
        most = (x.shape[2] for x in anchor.inputs)  # of the queries, and then of the keys
        return dict(zip(anchor.op.lengths(anchor.inputs), most, strict=False))

    @property
    def indices(self) -> dict[Value, int]:
        """The operands that its gathers take as indices, each with the size of that axis."""
        sizes = {
            x.inputs[1]: x.inputs[0].shape[x.op.axis]
            for x in self.anchors
            if isinstance(x.op, ops.Gather | ops.GatherElements)
        }
        return {x: size for x, size in sizes.items() if x in self.inputs and size}

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *(y for node in self.nodes for y in node.outputs))

    @cached_property
    def is_symbolic(self) -> bool:
        attributes = (size for node in self.nodes for size in node.op.sizes)
        return is_symbolic(attributes) or any(x.is_symbolic for x in self.values)

    @property
    def is_packed(self) -> bool:
        return self.live is not None and isinstance(self.live.number, Value)

    def most(self, size: int) -> int:
        return self.bucket.most(size) if self.bucket else size

    @property
    def at_example(self) -> Partition:
        """With no symbolic size: as it is timed, if it has a bucket."""
        return self.with_sizes(self.bucket.example.of) if self.bucket else self

    @property
    def moved_bytes(self) -> int:
        return sum(x.size * x.layout.dtype.itemsize for x in self.operands)

    @property
    def stores_narrow(self) -> bool:
        """Whether its results keep no more digits than 16 bits have."""
        return all(
            y.layout.dtype in NARROW_FLOATS
            or (isinstance(y.op, ops.Quantize) and y.dtype.itemsize == 1)
            for y in self.outputs
        )

    @property
    def kept(self) -> Kept | None:
        return self.anchor.kept if self.anchor else None

    @property
    def why_not_attention(self) -> str | None:
        """Why its softmax, whose result multiplies values, is not part of fused attention."""
        if self.anchor and isinstance(self.anchor.op, ops.Softmax) and self.anchor.declined:
            return self.anchor.declined.reason
        return None

    @property
    def why_not_8_bit(self) -> str | None:
        """Why its product, whose operands are both quantised, multiplies floats."""
        is_product = self.anchor and isinstance(self.anchor.op, ops.Conv | ops.MatMul)
        declined = self.anchor.declined if self.anchor and is_product else None
        return declined.reason if isinstance(declined, NotEightBit) else None

    @property
    def exact(self) -> bool:
        """Whether a product needs every bit of float32 operands, so that TF32 will not do."""
        return any(node.kept is not None and node.kept.exact for node in self.anchors)

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for partitions that one plan can run, at other addresses."""
        values = self.values
        number = {value: i for i, value in enumerate(values)}
        code = tuple(
            (node.op, *(_literal(x) if isinstance(x, Constant) else number[x] for x in node.inputs))
            for node in self.nodes
        )
        memory = tuple(
            (
                x.type,
                x.layout.dtype,
                x.layout.strides,
                min(x.layout.alignment, 16),
                type(x) is Weight,
            )
            for x in values
        )
        signature = code, memory, tuple(number[y] for y in self.outputs), self.group, self.exact
        live = (self.live.total, self.is_packed) if self.live else ()
        if not self.bucket:
            return *signature, *live
        offsets = (x.layout.offset for x in values)
        return *signature, *live, tuple(self.bucket.ranges), self.is_prepared, *offsets

    @cached_property
    def placement(self) -> Hashable:
        """Equal for partitions of one signature whose operands also lie alike in their buffers."""
        return self.signature, self.live, *((x.layout.offset, x.buffer.shape) for x in self.values)

    def with_sizes(self, change: Callable[[int], int]) -> Partition:
        stored = {}
        for x in self.values:
            shape = tuple(map(change, x.shape))
            axes = zip(shape, x.layout.strides, strict=True)
            strides = tuple(0 if size == 1 else change(stride) for size, stride in axes)
            stored[x] = shape, Layout(x.layout.dtype, strides, change(x.layout.offset))
        return self.stored_as(stored, change)

    def stored_as(
        self, stored: Mapping[Value, tuple[Shape, Layout]], change: Callable[[int], int] = int
    ) -> Partition:
        """A copy whose `values` have other shapes and layouts. Its operands keep their order."""
        types = {x: TensorType(x.dtype, shape) for x, (shape, _) in stored.items()}
        new = {x: x if isinstance(x, Weight) else Value(types[x]) for x in self.inputs}
        nodes = []
        for old in self.nodes:
            inputs, results = [new.get(x, x) for x in old.inputs], [types[y] for y in old.outputs]
            nodes.append(node := Node(old.op.with_sizes(change), inputs, old.lineage, results))
            node.kept = old.kept
            new.update(zip(old.outputs, node.outputs, strict=True))
        for x, (_, layout) in stored.items():
            new[x].layout = layout
        outputs = tuple(new[y] for y in self.outputs)
        live = self.live and self.live._replace(total=change(self.live.total))
        return Partition(tuple(nodes), outputs, self.reason, group=self.group, live=live)

    def split(self, count: int, reason: str) -> tuple[Partition, Partition]:
        """The first `count` nodes, which end for `reason`, and the rest."""
        head, rest = self.nodes[:count], self.nodes[count:]
        needed = {*self.outputs, *(x for node in rest for x in node.inputs)}
        stored = tuple(y for node in head for y in node.outputs if y in needed)
        later = tuple(y for y in self.outputs if y not in stored)
        piece = partial(Partition, live=self.live)
        return piece(head, stored, reason), piece(rest, later, self.reason)


def _literal(constant: Constant) -> Hashable:
    return constant.type, constant.array.tobytes()
