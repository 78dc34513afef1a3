"""Applies local rules to a graph in one sweep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from onnx2cudnn._compile.analysis.matching import ends_round_trip
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._util.turns import pause

RuleFunction: TypeAlias = Callable[["Rewriter", Node], Value | None]


class Rule(NamedTuple):
    op_names: Collection[str]
    function: RuleFunction


def rule(*op_names: str) -> Callable[[RuleFunction], Rule]:
    """Declares a rule, which gives an equivalent of a node's result, or None to decline."""
    return functools.partial(Rule, op_names)


class Rewriter(Builder):
    """A builder that offers each node to the rules, those that rules make included."""

    def __init__(self, graph: Graph, pool: ConstantPool, rules: Iterable[Rule]) -> None:
        super().__init__(pool)
        self._graph = graph
        self._rules: dict[str, list[RuleFunction]] = {}
        for op_names, function in rules:
            for name in op_names:
                self._rules.setdefault(name, []).append(function)
        self._uses: dict[Value, int] = {}
        self._rewritten: dict[Node, Sequence[Value]] = {}
        self.new: dict[Value, Value] = {}  # what each value of the old graph has become

    def is_exclusive(self, value: Value) -> bool:
        """Whether one node alone needs `value`, so that replacing that node removes it too."""
        return self._uses.get(value, 1) == 1

    def absorb(self, *values: Value) -> None:
        """Makes the nodes built next stand for the producers of `values` as well."""
        self.lineage = (*(x.node.lineage for x in values if x.node), self.lineage)

    def absorb_between(self, result: Value, *operands: Value) -> None:
        """Absorbs everything that computes `result` from `operands`."""
        pending, seen = [result], set(operands)
        while pending:
            if (value := pending.pop()) not in seen and value.node:
                seen.add(value)
                self.absorb(value)
                pending += value.node.inputs

    def decline(self, node: Node, declined: Declined) -> None:
        """Notes why `node` was not fused. What later passes make of it inherits the note."""
        node.lineage = (node.lineage, declined)

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        outputs = super().emit_all(op, *inputs)
        return (
            self._offer(node)
            if (node := outputs[0].node) and node.outputs == tuple(outputs)
            else outputs
        )

    def _offer(self, node: Node) -> Sequence[Value]:
        if node not in self._rewritten:
            self._rewritten[node], lineage = node.outputs, self.lineage
            for function in self._rules.get(node.op.name, ()) if len(node.outputs) == 1 else ():
                replacement = function(self, node)
                self.lineage = lineage
                if replacement is not None:
                    assert replacement.type == node.output.type, (function, node, replacement)
                    self._rewritten[node] = (replacement,)
                    break
        return self._rewritten[node]

    def sweep(self, replace: Callable[[Node], Value | None] | None = None) -> Graph:
        """Builds the new graph. `replace` may decide first, from a node of the old one."""
        graph, new = self._graph, self.new
        outputs = set(graph.outputs)
        for node in graph.nodes:
            pause()
            self.lineage = node.lineage
            inputs = tuple(new.get(x, x) for x in node.inputs)
            if ends_round_trip(node.output) and not isinstance(inputs[0].op, ops.Cast):
                # A rule took the narrowing into another op, whose result a fused step never rounds.
                inputs = (super().emit_all(ops.Cast(inputs[0].dtype), inputs[0])[0],)
            results: Sequence[Value]
            if replace and (replacement := replace(node)):
                results = (replacement,)
            elif inputs == node.inputs and self.adopt(node) is node:
                results = self._offer(node)
            else:
                results = self.emit_all(node.op, *inputs)
            for old, result in zip(node.outputs, results, strict=True):
                new[old] = result
                uses = self._uses.get(result, 0) + len(graph.readers.get(old, ()))
                if old in outputs:
                    uses += 1
                if result in inputs:  # the node has vanished, and its readers take its place
                    uses -= 1
                self._uses[result] = uses
        return Graph(graph.inputs, [new.get(x, x) for x in graph.outputs])


def rewrite(graph: Graph, pool: ConstantPool, rules: Iterable[Rule]) -> Graph:
    return Rewriter(graph, pool, rules).sweep()
