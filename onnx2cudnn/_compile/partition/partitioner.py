"""Grows partitions from anchors, then chains the pointwise ops that are left.

Whatever reads a partition's results from outside comes after its last node in the graph's order.
Partitions can therefore run in the order of their last nodes, and never form a cycle.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence

from onnx2cudnn._compile.partition.dataflow import Dataflow
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import grows_in_place
from onnx2cudnn._ir.dims import guess, is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.products import is_8_bit
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS, Shape

_MOST_NODES = 48
# A smaller operand is recomputed for every element that it meets, which pays only in small tensors.
_RECOMPUTED_UP_TO = 1 << 16
_TAKES_EPILOGUE = (
    ops.Conv,
    ops.ConvTranspose,
    ops.MatMul,
    ops.Pool,
    ops.Reduce,
    ops.RowMax,
    ops.Softmax,
    ops.Norm,
    ops.Concat,
    ops.Pad,
    ops.Gather,
    ops.GatherElements,
    ops.Interpolate,
    ops.Sample,
)


def grow_partitions(dataflow: Dataflow) -> list[Partition]:
    return _Partitioner(dataflow).run()


class _Partitioner:
    def __init__(self, dataflow: Dataflow) -> None:
        self._dataflow, self._readers = dataflow, dataflow.readers
        self._position, self._outputs = dataflow.position, dataflow.outputs
        self._place_in_group: dict[Node, float] = dict(self._position)
        self._group: dict[Node, list[Node]] = {}

    def run(self) -> list[Partition]:
        nodes = self._dataflow.nodes
        anchors = [n for n in nodes if not isinstance(n.op, ops.View | ops.Join | ops.Elementwise)]
        for anchor in anchors:
            self._claim([anchor], anchor)
            if isinstance(anchor.op, _TAKES_EPILOGUE):
                self._grow_epilogue(anchor)
        for anchor in anchors:
            if isinstance(anchor.op, ops.Reduce | ops.RowMax | ops.Softmax | ops.Norm):
                self._grow_backwards(anchor, anchor.inputs[0].shape, anchor.inputs)
            elif isinstance(anchor.op, ops.Conv | ops.MatMul):
                self._take_coded_operands(anchor)
            elif grows_in_place(anchor.output):
                self._grow_backwards(anchor, anchor.inputs[1].shape, anchor.inputs[1:2])
        for node in nodes:
            if isinstance(node.op, ops.Quantize) and self._is_free(node):
                self._join_norm(node)
        for node in reversed(nodes):
            if self._is_free(node):
                self._claim([node], node)
                self._grow_backwards(node, node.output.shape, node.inputs)
        groups = {
            id(group): sorted(group, key=self._place_in_group.__getitem__)
            for group in self._group.values()
        }
        return [*map(self._finish, sorted(groups.values(), key=lambda g: self._position[g[-1]]))]

    def _is_free(self, node: Node) -> bool:
        return isinstance(node.op, ops.Elementwise) and node not in self._group

    def _claim(self, nodes: Iterable[Node], owner: Node) -> None:
        group = self._group.setdefault(owner, [])
        for node in nodes:
            group.append(node)
            self._group[node] = group

    def _grow_epilogue(self, anchor: Node) -> None:
        """Takes pointwise readers up to the anchor's farthest post-dominator among them.

        Readers are visited in topological order. Where none is left waiting, all paths have met.
        """
        taken: list[Node] = []
        waiting: list[int] = []
        last, closed = anchor, 0
        while last.output not in self._outputs and len(taken) < _MOST_NODES:
            for reader in self._dataflow.dag.successors(last):
                if self._position[reader] not in waiting:
                    heapq.heappush(waiting, self._position[reader])
            if not waiting:
                break
            last = self._dataflow.nodes[heapq.heappop(waiting)]
            if not self._is_free(last) or last.output.shape != anchor.output.shape:
                break
            taken.append(last)
            closed = closed if waiting else len(taken)
        taken = taken[:closed]
        # Codes are smaller than what they stand for, so a pointwise reader dequantises them itself.
        if (
            taken
            and isinstance(taken[-1].op, ops.Dequantize)
            and taken[-1].inputs[0].dtype.itemsize == 1
        ):
            readers = self._readers(taken[-1].output)
            if len(readers) == 1 and isinstance(readers[0].op, ops.Elementwise | ops.Reduce):
                taken.pop()
        if taken and self._suits_the_next_norm(anchor, *taken):
            taken.pop()
        # Attention scores pass through memory either way, and a softmax compiles far quicker.
        if taken and isinstance(anchor.op, ops.MatMul) and anchor.inputs[1].rank > 2:
            if any(isinstance(r.op, ops.Softmax) for r in self._readers(taken[-1].output)):
                return
        self._claim(taken, anchor)

    def _suits_the_next_norm(self, *nodes: Node) -> bool:
        """Whether the last of `nodes` adds a 16-bit GEMM's result to a float32 residual stream.

        The quickest GEMMs store only their own type. The kernel for one token stores any.
        """
        x, y = nodes[-2].output, nodes[-1].output
        if not isinstance(nodes[0].op, ops.MatMul) or nodes[-1].op.name != "add" or y.rank < 2:
            return False
        if any(node.output in nodes[-1].inputs for node in nodes[:-2]):
            return False  # the GEMM would have two results
        is_one_token = not is_symbolic(y.shape[-2:-1]) and y.shape[-2] == 1
        widens = x.layout.dtype in NARROW_FLOATS and y.layout.dtype == FLOAT32
        is_normalised = any(isinstance(reader.op, ops.Norm) for reader in self._readers(y))
        return widens and is_normalised and not is_one_token

    def _take_coded_operands(self, anchor: Node) -> None:
        """Has an epilogue dequantise its own residual, and compute an 8-bit product's scales."""
        group, y = self._group[anchor], anchor.output
        for reader in itertools.islice(group, 1, None):  # which grows meanwhile
            for x in reader.inputs:
                if not (x.node and self._is_free(x.node)) or x in self._outputs:
                    continue
                is_parameter = is_8_bit(anchor) and x.size in (1, *y.shape) and x.shape != y.shape
                is_own = all(r in group and r is not anchor for r in self._readers(x))
                if is_own and (is_parameter or isinstance(x.op, ops.Dequantize)):
                    self._claim([x.node], anchor)
                    first_read = min(map(self._place_in_group.__getitem__, self._readers(x)))
                    self._place_in_group[x.node] = first_read - 1 / _MOST_NODES

    def _join_norm(self, quantize: Node) -> None:
        """Fuses a quantize into the norm before it, which then stores both results."""
        x, *parameters = quantize.inputs
        group = self._group.get(x.node) if x.node else None
        if not group or not isinstance(group[0].op, ops.Norm) or x.shape != group[0].output.shape:
            return
        inside = (r for node in group for r in self._readers(node.output))
        later = all(r in group or self._position[r] >= self._position[quantize] for r in inside)
        if later and all(not parameter.node and parameter.size == 1 for parameter in parameters):
            self._claim([quantize], group[0])

    def _grow_backwards(self, owner: Node, shape: Shape, operands: Sequence[Value]) -> None:
        """Takes the pointwise producers that nothing outside needs sooner."""
        group = self._group[owner]
        end = max(map(self._position.__getitem__, group))
        waiting = [-self._position[x.node] for x in operands if x.node]
        heapq.heapify(waiting)
        while waiting and len(group) < _MOST_NODES:
            node = self._dataflow.nodes[-heapq.heappop(waiting)]
            y = node.output
            if not self._is_free(node) or (
                y.shape != shape and guess(math.prod(shape)) > _RECOMPUTED_UP_TO
            ):
                continue
            outside = [r for r in self._readers(y) if self._group.get(r) is not group]
            if outside or y in self._outputs:
                # A norm also stores the residual sum that it normalises.
                stores_it = isinstance(owner.op, ops.Norm) and y is owner.inputs[0]
                readers = self._dataflow.past_views(outside)  # which may be in the group itself
                if not stores_it or any(self._position[r] <= end for r in readers):
                    continue
            self._claim([node], owner)
            for x in node.inputs:
                if x.node:
                    heapq.heappush(waiting, -self._position[x.node])

    def _finish(self, nodes: list[Node]) -> Partition:
        group = self._group[nodes[0]]
        edges = (item for node in nodes for item in self._dataflow.dag.succ[node].items())
        read = {y for to, edge in edges if self._group.get(to) is not group for y in edge["values"]}
        needed = tuple(y for node in nodes for y in node.outputs if y in read or y in self._outputs)
        # cuDNN writes all the results of an op that has several, needed or not.
        stored = nodes[-1].outputs if len(nodes[-1].outputs) > 1 else needed
        return Partition(tuple(nodes), stored, f"ends here: {self._why_it_ends(nodes, needed[-1])}")

    def _why_it_ends(self, nodes: list[Node], y: Value) -> str:
        readers, viewed, returned = [], False, False
        pending = [y]
        while pending:
            returned |= (value := pending.pop()) in self._outputs
            for reader in self._readers(value):
                if isinstance(reader.op, ops.View):
                    viewed = True
                    pending.append(reader.output)
                elif isinstance(reader.op, ops.Join):
                    return "its result is written into a concatenation"
                else:
                    readers.append(reader)
        if returned:
            return "its result is an output"
        if (count := len({id(self._group[reader]) for reader in readers})) > 1:
            return f"its result is read by {count} partitions"
        name = readers[0].op.name
        if not isinstance(readers[0].op, ops.Elementwise):
            return f"the {name} that follows starts a partition of its own"
        if viewed:
            return f"the {name} that follows reads its result rearranged"
        if readers[0].output.shape != y.shape:
            return f"the {name} that follows broadcasts its result to a larger shape"
        others = self._group[readers[0]]
        if not isinstance(others[0].op, ops.Elementwise):
            return f"the {name} that follows is fused with a {others[0].op.name} instead"
        if len(nodes) >= _MOST_NODES or len(others) >= _MOST_NODES:
            return f"a partition holds at most {_MOST_NODES} ops"
        if not isinstance(nodes[-1].op, (*_TAKES_EPILOGUE, ops.Elementwise)):
            return f"no op can be fused after {nodes[-1].op.name}"
        return f"the {name} that follows is one of several readers that do not meet again"
