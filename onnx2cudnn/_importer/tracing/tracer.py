"""Lowers a block's nodes to primitives for given input types.

Tracing goes as far as it can without knowing any data. Where a lowering needs a tensor's numbers,
the segment ends, as at a graph break in TorchDynamo. Such a tensor is a *question*, and what the
host reads from it is an *answer*. The next segment starts at the same node, with the answers. What
the node had computed is computed again, unless it was `retained`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from onnx2cudnn._importer.model import Block, Item, OnnxNode
from onnx2cudnn._ir import limits, ops, tables
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.caches import Cache, CacheType
from onnx2cudnn._ir.constants import Constant, ConstantPool, scalar
from onnx2cudnn._ir.dims import Dim, Scope, all_equal, is_symbolic, symbols_in
from onnx2cudnn._ir.graph import Graph, Lineage, Progression, Value
from onnx2cudnn._ir.need import INDEX, OUTPUT, Need
from onnx2cudnn._ir.segment import (
    Answers,
    CachePlace,
    Draw,
    Incoming,
    Place,
    Segment,
    Signature,
)
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import BOOL, INT64, INTEGERS, Array, DType, Shape, TensorType, require
from onnx2cudnn._util.errors import Error, ModelError, UnsupportedError
from onnx2cudnn._util.turns import pause

# It starts the live name of a tensor that one node keeps across its own question.
_RETAINED = "(retained) "


_NO_BLOCK = Block((), (), (), {})


class Restart(Exception):
    """A symbol has been solved, and the segment must be traced again without it."""


class HostDriven(Exception):
    """A loop cannot be one batch after all. The segment ends before it, and the host drives it."""


class _NeedsData(Exception):
    def __init__(self, questions: dict[int, Value]) -> None:
        self.questions = questions


def _output_needs(
    block: Block,
    places: Mapping[str, Place | list[Place] | None],
    asked: Mapping[int, Place],
    count: int,
) -> tuple[Need, ...]:
    needs = [INDEX if position in asked.values() else OUTPUT for position in range(count)]
    for name, place in places.items():
        if isinstance(place, int) and name in block.needs:
            needs[place] = max(needs[place], block.needs[name])
    return tuple(needs)


class Tracer(Builder):
    """The builder that lowerings get. `symbols` are those of its inputs' sizes, if any.

    An analysis follows a trace by subclassing it. These are the methods to override:

    - `lower_node`, `inline` and `emit_all`, to see each node, body and primitive.
    - `input_for`, `empty` and `random_key`, to see each value that no primitive gives.
    - `results_of`, to replace a node's lowering.
    - `known_symbolically`, `pin_sizes` and `materialised`, to go on where a compiled trace would
      end its segment or pin a size.
    """

    def __init__(self, pool: ConstantPool, symbols: Scope | None = None) -> None:
        super().__init__(pool)
        self._symbols, self._solved = symbols, len(symbols.solved) if symbols else 0
        self.tables: dict[Value, Table] = {}  # the inputs that the host computes from sizes
        self._table_values: dict[Table, Value] = {}
        self.block = _NO_BLOCK  # the one that is being lowered
        self.scope: dict[str, Item] = {}  # its tensors so far, by name
        self._answers: dict[int, Constant | Table] = {}
        # Where a question arises: the way to its node, and what that node has asked or inlined.
        # A plain count would depend on what folds, which differs between symbols and integers.
        self._route: tuple[int, ...] = ()
        self._asked = 0
        self._ordinals: dict[tuple[int, ...], int] = {}
        self._revealed: dict[Value, Value] = {}
        self._retained: dict[str, Value] = {}
        self.node: OnnxNode | None = None  # being lowered; after an error, the one that raised it
        self._draws: dict[Value, Draw] = {}
        self._empties: set[Value] = set()

    def random_key(self) -> Value:
        """A uint64 scalar that differs from run to run."""
        assert self.node
        key = Value(Draw.TYPE)
        self._draws[key] = Draw(self.node.generator)
        return key

    def table(self, type: TensorType, function: Callable[..., Any], *arguments: Hashable) -> Value:
        """`function(*arguments)`. Where those are symbolic, the host computes it for each run."""
        if not is_symbolic(arguments):
            return self.constant(np.asarray(function(*arguments)).astype(type.dtype, copy=False))
        return self.input_for(Table(type, function, arguments))

    def literal(self, data: Any, dtype: DType) -> Value:
        if self._symbols and is_symbolic((elements := np.asarray(data, object)).flat):
            return self.input_for(Table.listing(elements, dtype))
        return self.constant(data, dtype)

    def positions(self, shape: Shape, axis: int, dtype: DType = INT64) -> Value:
        limits.check_table(size := shape[axis])
        return self.along(self.table(TensorType(dtype, (size,)), np.arange, size), axis, len(shape))

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        if self.tables and (folded := self._folded(op, inputs) or self._compared(op, inputs)):
            return (folded,)
        if self._empties and not self._empties.isdisjoint(inputs):
            types = op.results(*(x.type for x in inputs))
            if not any(type.size for type in types):
                return [*map(self.empty, types)]
            inputs = tuple(map(self.materialised, inputs))
        return super().emit_all(op, *inputs)

    def empty(self, type: TensorType) -> Value:
        """A tensor with no elements. With symbolic sizes it is no constant until `materialised`."""
        if not is_symbolic(type.shape):
            return super().empty(type)
        self._empties.add(x := Value(type))
        return x

    def materialised(self, x: Value) -> Value:
        """`x` as a program can read it: an empty tensor becomes a constant, pinning its sizes."""
        return super().empty(x.type) if x in self._empties else x

    def _folded(self, op: ops.Op, inputs: Sequence[Value]) -> Value | None:
        """Folds shape arithmetic on symbolic sizes. None where the op is anything else."""
        if not any(x in self.tables for x in inputs) or is_symbolic(op.sizes):
            return None
        operands = [elements for x in inputs if (elements := self.elements_of(x)) is not None]
        if len(operands) < len(inputs):
            return None
        result, *others = op.results(*(x.type for x in inputs))
        if others or not 0 < result.size <= tables.MOST_FOLDED:
            return None
        elements = tables.fold(op, operands, result)
        return None if elements is None else self.literal(elements, result.dtype)

    def _compared(self, op: ops.Op, inputs: Sequence[Value]) -> Value | None:
        """Folds `0 <= positions`, with which transformers makes a padding mask vary by query."""
        if op.name != "less_equal" or (least := scalar(inputs[0])) is None:
            return None
        table = self.tables.get(inputs[1].root)
        first, step = (table and table.progression) or (math.nan, 0)
        if not (least <= first and step > 0):
            return None
        return self.full(op.results(*(x.type for x in inputs))[0].shape, True, BOOL)

    def elements_of(self, x: Value) -> Array | None:
        """The ints and `Dim`s in a small tensor such as a shape, if tracing knows them."""
        if isinstance(x, Constant):
            return tables.as_elements(x.array) if x.size <= tables.MOST_FOLDED else None
        return self.tables[x].elements if x in self.tables else None

    def known(self, *values: Value) -> list[Array]:
        """The numbers in `values`. Asking for several at once saves trips to the host."""
        arrays = zip(self.known_symbolically(*values), values, strict=True)
        return [array.astype(value.dtype, copy=False) for array, value in arrays]

    def known_symbolically(self, *values: Value) -> list[Array]:
        """As `known`, except that an array may be of objects, with `Dim`s among them."""
        arrays, questions = [], {}
        for turn, value in enumerate(values, self._asked):
            if isinstance(value, Constant):
                arrays.append(value.array)
                continue
            known = value
            ordinal = self._ordinals.setdefault((*self._route, turn), len(self._ordinals))
            if answer := self._answers.get(ordinal):
                known = self._revealed[value] = self.input_for(answer)
            array = known.array if isinstance(known, Constant) else self.elements_of(known)
            if array is None:
                questions[ordinal] = value
            else:
                arrays.append(array)
        self._asked += len(values)
        if questions:
            raise _NeedsData(questions)
        return arrays

    def retained(self, label: str, value: Value) -> Value:
        """`value`, which the segment gives to the next if this node goes on to ask a question."""
        if isinstance(value, Constant):
            return value
        name = ".".join(map(str, (_RETAINED + label, *self._route)))
        stored = self._retained.setdefault(name, value)
        require(all_equal(stored.shape, value.shape), f"{stored.type} is not {value.type}")
        return self.reshape(stored, value.shape)

    def inline(self, block: Block, arguments: Sequence[Item]) -> tuple[Item, ...]:
        """Lowers a branch or a function's body in place."""
        inner = {name: self.lookup(name) for name in block.captures}
        inner |= zip(block.inputs, arguments, strict=False)
        outer = self.scope, self.block, self.lineage
        self.scope, self.block = inner, block
        route, turn = self._route, self._asked
        try:
            for position, node in enumerate(block.nodes):
                self._route, self._asked = (*route, turn, position), 0
                self.lower_node(node, outer[2])
            return tuple(map(self.lookup, block.outputs))
        finally:
            self.scope, self.block, self.lineage = outer
            self._route, self._asked = route, turn + 1

    def trace(
        self, block: Block, positions: range, live: Mapping[str, Signature], answers: Answers
    ) -> tuple[Graph, Segment]:
        """Lowers the nodes at `positions`, up to the first that needs the host."""
        self.block, self._answers, self._ordinals = block, dict(answers), block.ordinals
        incoming = {x: at for x, at in self._declare(live) if self.is_data(x)}
        self._retained = {
            name: cast(Value, x) for name, x in self.scope.items() if name.startswith(_RETAINED)
        }
        end, questions = positions.start, {}
        while end in positions and block.nodes[end].may_be_traced:
            self._asked = 0
            if self._symbols:
                self._symbols.position = end
            try:
                self.lower_node(block.nodes[end], ())
            except _NeedsData as needed:
                questions = needed.questions
                break
            except HostDriven:
                break
            self._forget_answers()
            end += 1

        outputs: dict[Value, int] = {}
        if self._symbols:
            self._symbols.cause, self._symbols.position = "an empty result", None

        def place(value: Value, name: str = "") -> Place:
            if isinstance(value.op, ops.Keep):
                position = outputs.setdefault(value, len(outputs))
                return CachePlace(position, value.dtype, value.op.axis)
            if isinstance(value, Cache):
                if block.caches.get(name) != block.caches[incoming[value].name]:
                    value = self.emit(ops.Copy(), value)
            value = value if value in incoming else self.materialised(value)
            if isinstance(value, Constant):
                return value
            found = incoming.get(value) or self.tables.get(value)
            return found or outputs.setdefault(value, len(outputs))

        def locate(name: str, item: Item) -> Place | list[Place] | None:
            if isinstance(item, list):
                return [*map(place, item)]
            return None if item is None else place(item, name)

        later = {name: x for name, x in self.scope.items() if block.last_read.get(name, -1) >= end}
        later |= self._retained
        places = {name: locate(name, item) for name, item in later.items()}
        asked = {ordinal: place(value) for ordinal, value in questions.items()}
        graph = Graph((), outputs=list(outputs))
        graph.output_needs = _output_needs(block, places, asked, len(outputs))
        fed: dict[Value, Incoming | Draw | Table] = {**incoming, **self._draws, **self.tables}
        graph.inputs = tuple(value for value in fed if value in graph.readers)
        sources = tuple(fed[value] for value in graph.inputs)
        answered = tuple(self._answers.items())
        symbolic = tuple(self._symbolic_sizes(later))
        return graph, Segment(bool(outputs), sources, places, end, answered, asked, symbolic)

    def is_data(self, x: Value) -> bool:
        """Whether `x` is neither a constant nor known from sizes."""
        return not isinstance(x, Constant) and x not in self.tables

    def _symbolic_sizes(self, live: Mapping[str, Item]) -> Iterator[tuple[str, int, str]]:
        for name, x in live.items() if self._symbols else ():
            if isinstance(x, Value):
                sizes = enumerate(self._sizes_in(x))
                yield from ((name, index, str(n)) for index, n in sizes if isinstance(n, Dim))

    def _sizes_in(self, x: Value) -> Sequence[Any]:
        """The elements of a shape, or else the shape of a tensor."""
        elements = self.tables[x].elements if x in self.tables else None
        return x.shape if elements is None else list(elements.flat)

    def _declare(self, live: Mapping[str, Signature]) -> Iterator[tuple[Value, Incoming]]:
        for name, signature in live.items():
            if isinstance(signature, TensorType | CacheType | Constant | Table):
                self.scope[name] = value = self.input_for(signature)
                yield value, Incoming(name, None)
            elif signature is None:
                self.scope[name] = None
            else:
                self.scope[name] = values = [self.input_for(element) for element in signature]
                yield from ((value, Incoming(name, i)) for i, value in enumerate(values))

    def input_for(self, signature: TensorType | CacheType | Constant | Table) -> Value:
        """The value that stands for something which the segment is given."""
        if isinstance(signature, Constant):
            return signature
        if isinstance(signature, CacheType):
            return Cache(signature)
        if isinstance(signature, Table):
            if signature not in self._table_values:
                value = self.input_for(signature.type)
                if value.dtype in INTEGERS and value.rank == 1 and signature.start_and_step:
                    value = Progression(value.type, *signature.start_and_step)
                self._table_values[signature], self.tables[value] = value, signature
            return self._table_values[signature]
        limits.check_tensor(signature.shape)
        return Value(signature) if signature.size else self.empty(signature)

    def _forget_answers(self) -> None:
        """Drops a finished node's answers. A named tensor that the host read stays a constant."""
        if self._revealed:
            for name, item in self.scope.items():
                if isinstance(item, Value) and item in self._revealed:
                    self.scope[name] = self._revealed[item]
        self._answers, self._revealed, self._retained = {}, {}, {}

    def lookup(self, name: str) -> Item:
        """What a name stands for in the block that is being lowered."""
        if name in self.scope or not name:
            return self.scope.get(name)
        return self.block.constants.get(name)

    def lower_node(self, node: OnnxNode, callers: Lineage) -> None:
        """Lowers one node, and puts its results in `scope`."""
        pause()
        caller, self.node, self.lineage = self.node, node, (*callers, node.name)
        items = [*map(self.lookup, node.inputs)]
        if self._symbols:
            results = self._symbolic_results(node, items, self._symbols)
        else:
            results = self._checked_results(node, items)
        self.scope |= zip(node.outputs, results, strict=False)
        self.scope.pop("", None)
        self.node = caller

    def _symbolic_results(
        self, node: OnnxNode, items: list[Item], symbols: Scope
    ) -> Sequence[Item]:
        """Lowers a node. If that fails, pins its symbols, since it may yet suit integers."""
        symbols.cause = node.name
        try:
            results = self._checked_results(node, items)
        except Error as error:
            if len(symbols.solved) == self._solved:
                symbols.pin(self.symbols_of(items), str(error).removeprefix(f"{node}: "))
            if len(symbols.solved) == self._solved:
                raise
        if len(symbols.solved) != self._solved:
            raise Restart
        return results

    def symbols_of(self, items: Sequence[Item]) -> set[int]:
        """The symbols in the shapes of `items`, and in the elements of any that are shapes."""
        values = (x for item in items for x in (item if isinstance(item, list) else [item]) if x)
        return symbols_in(n for x in values for n in (*x.shape, *self._sizes_in(x)))

    def pin_sizes(self, items: Sequence[Item]) -> None:
        """Restarts the trace with integers for the symbols in `items`, if they have any."""
        if self._symbols and (numbers := self.symbols_of(items)):
            self._symbols.pin(numbers, "it takes no symbolic sizes")
            raise Restart

    def _checked_results(self, node: OnnxNode, items: list[Item]) -> Sequence[Item]:
        try:
            results = self.results_of(node, items)
            require(not any(node.outputs[len(results) :]), "it names too many outputs")
        except Error as error:
            error.args = (f"{node}: {error}",)
            raise error from None
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise ModelError(f"{node}: its inputs and attributes do not fit ({error})") from error
        except MemoryError:
            raise UnsupportedError(f"{node}: it needs a constant too large for memory") from None
        return results

    def results_of(self, node: OnnxNode, items: list[Item]) -> Sequence[Item]:
        """Calls a node's lowering. Constant results are memoised, as every layer repeats them."""
        if node.blocks or not all(type(item) is Constant for item in items):
            return node.lower(self, node, items)
        key = node.meaning, *cast(list[Constant], items)
        if known := self.pool.small_results.get(key):
            return known
        results = node.lower(self, node, items)
        if all(type(result) is Constant for result in results):
            self.pool.remember(key, cast(tuple[Constant, ...], tuple(results)))
        return results
