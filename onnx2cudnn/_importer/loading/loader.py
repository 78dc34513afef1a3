"""Turns a `ModelProto` into a `Model`, and lists everything in it that cannot be run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import networkx as nx
import onnx
from onnx import AttributeProto

from onnx2cudnn._importer.analysis.infinities import names_that_may_be_infinite
from onnx2cudnn._importer.analysis.lookahead import mark_needs
from onnx2cudnn._importer.loading import quirks
from onnx2cudnn._importer.loading.schemas import check_against, find_schema, function_body
from onnx2cudnn._importer.loading.shape_inference import with_scan_output_types
from onnx2cudnn._importer.lowerings.registry import find_lowering
from onnx2cudnn._importer.model import (
    Block,
    Definition,
    Item,
    ItemType,
    Metadata,
    Model,
    OnnxNode,
    type_of,
)
from onnx2cudnn._importer.reading import files
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import FLOAT32, Array, require
from onnx2cudnn._util.errors import ModelError, UnsupportedError


def load_model(source: files.ModelSource | files.Unpacked) -> Model:
    proto, file = files.read_model(source)
    loader = _Loader(proto.functions, file)
    opsets = _opsets(proto.opset_import)
    require(opsets, "the model names no opset; it may be cut off")
    loader.check_size(proto.graph)
    main = loader.graph(with_scan_output_types(proto).graph, _Context(opsets), is_main=True)
    inputs = main.declared_inputs
    loader.raise_problems()
    if main.captures:
        raise ModelError(f"nothing in the model defines the value '{main.captures[0]}'")
    mark_needs(main)
    return Model(
        inputs=tuple(x for x in inputs if x.name not in main.constants),
        defaulted=tuple(x for x in inputs if x.name in main.constants),
        outputs=main.declared_outputs,
        finite_outputs=frozenset(main.outputs) - names_that_may_be_infinite(main),
        main=main,
        metadata=_metadata(proto),
        pool=loader.pool,
    )


def _metadata(model: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=_text(model.producer_name),
        producer_version=_text(model.producer_version),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(model.graph.doc_string),
        version=model.model_version,
        properties={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives a string field as bytes where it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


@dataclass(frozen=True)
class _Context:
    """What the nodes of a graph inherit from those around it."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of a function call
    prefix: str = ""
    names: dict[str, int] = dataclasses.field(default_factory=dict)  # how many nodes asked for each

    def inside(self, node_name: str, **changes: Any) -> _Context:
        return dataclasses.replace(self, prefix=f"{node_name}/", **changes)

    def name_nodes(self, protos: Sequence[onnx.NodeProto]) -> list[tuple[str, str | None]]:
        """A unique name for each node, and the name that it asked for, if another has that.

        ONNX leaves names optional and lets them repeat. A name in the file beats a made-up one.
        """
        names: list[tuple[str, str | None]] = [
            (f"{self.prefix}{x.name or f'{x.op_type}_{i}'}", None) for i, x in enumerate(protos)
        ]
        repeats = []
        for index in sorted(range(len(names)), key=lambda i: not protos[i].name):
            if (name := names[index][0]) in self.names:
                repeats.append(index)
            else:
                self.names[name] = 1
        for index in repeats:
            unique = shared = names[index][0]
            while unique in self.names:
                self.names[shared] += 1
                unique = f"{shared}#{self.names[shared]}"
            self.names[unique], names[index] = 1, (unique, shared)
        return names


@dataclass(frozen=True)
class _Expansion:
    """Lowers an op by inlining the function that ONNX defines it as, for its input types."""

    definition: Definition

    def __call__(self, b: Tracer, node: OnnxNode, items: list[Item]) -> Sequence[Item]:
        return b.inline(self.definition(tuple(map(type_of, items))), items)


class _Loader:
    def __init__(self, functions: Iterable[onnx.FunctionProto], file: files.DataSource) -> None:
        self.pool = ConstantPool()
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._file = file
        self._shared = dict[str, str]().setdefault  # protobuf makes a new string at each access
        self._problems: dict[str, list[str]] = {}

    def check_size(self, graph: onnx.GraphProto) -> None:
        """Counts nodes before functions are expanded, as a few can stand for billions."""

        @functools.cache
        def called(key: tuple[str, str, str], depth: int) -> int:
            function = self._functions[key]
            return count(function.node, depth) + inside(function.attribute_proto, depth + 1)

        def inside(attributes: Iterable[AttributeProto], depth: int) -> int:
            return sum(count(a.g.node, depth) for a in attributes if a.type == a.GRAPH)

        def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
            if depth > limits.DEEPEST_NESTING:
                raise UnsupportedError(
                    f"functions and subgraphs nest more than {limits.DEEPEST_NESTING} deep, "
                    "or a function calls itself"
                )
            total = len(nodes)
            for node in nodes if total <= limits.MOST_NODES else ():
                total += inside(node.attribute, depth + 1)
                if (key := (_domain(node.domain), node.op_type, node.overload)) in self._functions:
                    total += called(key, depth + 1)
            return total

        if (total := count(graph.node, 0)) > limits.MOST_NODES:
            raise UnsupportedError(
                f"the model has {total:,} nodes, counting each function call in full, "
                f"and the limit is {limits.MOST_NODES:,}"
            )

    def raise_problems(self) -> None:
        problems, self._problems = self._problems, {}
        if problems:
            lines = (f"  {problem}: {_some(places)}" for problem, places in problems.items())
            raise UnsupportedError("\n".join(["the model uses what cannot be run:", *lines]))

    @contextmanager
    def _noting_problems(self, place: str, topic: str = "") -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self._problems.setdefault(f"{topic}{error}", []).append(place)
        except ModelError as error:
            raise ModelError(f"{place}: {topic}{error}") from None

    def describe(self, info: onnx.ValueInfoProto, role: str) -> TensorInfo:
        declared, optional = info.type, info.type.HasField("optional_type")
        if optional:
            declared = declared.optional_type.elem_type
        if sequence := declared.HasField("sequence_type"):
            declared = declared.sequence_type.elem_type
        tensor, dtype, shape = declared.tensor_type, None, None
        require(isinstance(info.name, str), f"the name of {role} {info.name!r} is not UTF-8")
        with self._noting_problems(f"{role} '{info.name}'"):
            if (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
                raise UnsupportedError(f"a value of {kind} is not supported")
            dtype = files.element_type(tensor.elem_type) if tensor.elem_type else None
        if tensor.HasField("shape"):
            shape = tuple(
                d.dim_value
                if d.HasField("dim_value") and d.dim_value >= 0
                else _text(d.dim_param) or None
                for d in tensor.shape.dim
            )
        return TensorInfo(info.name, dtype, shape, "sequence" if sequence else "tensor", optional)

    def graph(self, graph: onnx.GraphProto, context: _Context, is_main: bool = False) -> Block:
        constants, unread = {}, quirks.unread_strings(graph)
        for tensor in (tensor for tensor in graph.initializer if tensor.name not in unread):
            with self._noting_problems(f"initializer '{tensor.name}'"):
                array = files.read_tensor(tensor, self._file)
                constants[tensor.name] = self._constant(array)
        for sparse in graph.sparse_initializer:
            with self._noting_problems(f"initializer '{sparse.values.name}'"):
                array = files.read_sparse_tensor(sparse, self._file)
                constants[sparse.values.name] = self._constant(array)
        # IR version 3 lists initializers as inputs, even in a subgraph, where nothing feeds them.
        fed = [x for x in graph.input if is_main or x.name not in constants]
        inputs, names = tuple(x.name for x in fed), tuple(x.name for x in graph.output)
        nodes, named = self._nodes(graph.node, context, inputs, constants, unread)
        maps = _maps(nodes) if is_main else {}
        outputs = tuple(maps.get(x.name) or self.describe(x, "output") for x in graph.output)
        declared = tuple(self.describe(x, "input") for x in fed)
        ends = outputs, declared
        return _sorted(
            Block(inputs, names, nodes, constants, *ends, constant_nodes=named, is_main=is_main)
        )

    def _constant(self, array: Array) -> Constant:
        return self.pool.intern(array) if array.nbytes <= 512 else Constant.of(array)

    def _nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        context: _Context,
        inputs: Collection[str],
        constants: dict[str, Constant],
        unread: Set[str] = frozenset(),
    ) -> tuple[tuple[OnnxNode, ...], dict[str, str]]:
        """The nodes that compute, and the tensor of each Constant node, which joins `constants`."""
        nodes, named = [], {}
        for proto, (name, shared) in zip(protos, context.name_nodes(protos), strict=True):
            if unread and not unread.isdisjoint(proto.output):
                named[name] = proto.output[0]
                continue
            qualified = ".".join(filter(None, (_domain(str(proto.domain)), str(proto.op_type))))
            topic = "" if quirks.is_for_one_machine(proto) else f"{qualified}: "
            with self._noting_problems(f"node '{name}'", topic):
                nodes.append(self._node(proto, name, shared, context))
        # Constant nodes join the initializers, so that tracing another shape skips them.
        tracer = Tracer(self.pool)
        for node in (node for node in nodes if node.op_type == "Constant" and not self._problems):
            (constant,), name = node.lower(tracer, node, []), node.outputs[0]
            assert isinstance(constant, Constant)
            if name in constants:
                same = quirks.are_identical(constants[name].array, constant.array)
                require(same, f"the constant '{name}' is defined twice, with different values")
            else:
                require(name not in inputs, f"'{name}' is defined twice")
                constants[name] = constant
            named[node.name] = name
        return tuple(node for node in nodes if node.op_type != "Constant"), named

    def _node(
        self, proto: onnx.NodeProto, name: str, shared: str | None, context: _Context
    ) -> OnnxNode:
        domain, inputs = _domain(proto.domain), [self._shared(x, x) for x in proto.input]
        while inputs and not inputs[-1]:
            inputs.pop()
        attributes = {
            a.name: context.arguments[a.ref_attr_name]
            if a.ref_attr_name
            else self._attribute(a, context.inside(name) if a.type == a.GRAPH else context)
            for a in quirks.attributes_of(proto)
            if not a.ref_attr_name or a.ref_attr_name in context.arguments
        }
        lower = self._lowering(proto, name, inputs, attributes, context)
        op_type = f"{domain}.{proto.op_type}" if domain else proto.op_type
        op_type = self._shared(op_type, op_type)
        definition = lower.definition if isinstance(lower, _Expansion) else None
        outputs = tuple([self._shared(y, y) for y in proto.output])
        return OnnxNode(
            name, op_type, tuple(inputs), outputs, attributes, lower, definition, shared
        )

    def _lowering(
        self,
        proto: onnx.NodeProto,
        name: str,
        inputs: list[str],
        attributes: dict[str, Any],
        context: _Context,
    ) -> Any:
        domain = _domain(proto.domain)
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            require(len(inputs) <= len(function.input), "wrong number of inputs")
            body = attributes["body"] = self._function(function, name, attributes, context)
            return lambda b, _, items: b.inline(body, items)
        if quirks.is_for_one_machine(proto):
            raise UnsupportedError(quirks.SAVE_A_PORTABLE_MODEL)
        # Tools add nodes without importing their domain. Only ONNX's own has versions to mix up.
        opset = context.opsets.get(domain, 1 if domain else None)
        if opset is None:
            raise ModelError("the model imports no opset for its domain; add one to opset_import")
        schema = find_schema(domain, proto.op_type, opset)
        lowering = find_lowering(domain, proto.op_type, opset)
        if schema:
            check_against(schema, proto, attributes)
        if lowering:
            if objections := "; ".join(lowering.objections(inputs, attributes)):
                raise UnsupportedError(quirks.with_advice(proto.op_type, objections))
            return lowering
        if schema and (schema.has_function or schema.has_context_dependent_function):
            # The definitions of the windows do arithmetic with this flag.
            require(attributes.get("periodic", 1) in (0, 1), "periodic must be 0 or 1")
            return _Expansion(self._definer(schema, proto, name, attributes, context))
        raise UnsupportedError(quirks.with_advice(proto.op_type, "the operator is not supported"))

    def _function(
        self,
        function: onnx.FunctionProto,
        caller: str,
        attributes: Mapping[str, Any],
        context: _Context,
    ) -> Block:
        arguments = {a.name: self._attribute(a, context) for a in function.attribute_proto}
        opsets = {**context.opsets, **_opsets(function.opset_import)}
        inner = context.inside(caller, opsets=opsets, arguments={**arguments, **attributes})
        constants: dict[str, Constant] = {}
        inputs, outputs = tuple(function.input), tuple(function.output)
        nodes, named = self._nodes(function.node, inner, inputs, constants)
        return _sorted(Block(inputs, outputs, nodes, constants, constant_nodes=named))

    def _definer(
        self,
        schema: Any,
        proto: onnx.NodeProto,
        caller: str,
        attributes: Mapping[str, Any],
        context: _Context,
    ) -> Definition:
        defaults = {
            name: self._attribute(attribute.default_value, context)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        template = onnx.NodeProto()  # a copy, which does not keep the whole model alive
        template.CopyFrom(proto)
        for attribute in [a for a in template.attribute if a.ref_attr_name]:
            template.attribute.remove(attribute)
            if attribute.name in attributes:
                passed = onnx.helper.make_attribute(attribute.name, attributes[attribute.name])
                template.attribute.append(passed)

        @functools.lru_cache(64)
        def definition(types: tuple[ItemType, ...]) -> Block:
            function = function_body(schema, context.opsets[""], template, types)
            fresh = dataclasses.replace(context, names={})  # for the same names with any types
            body = self._function(function, caller, {**defaults, **attributes}, fresh)
            self.raise_problems()
            return body

        return definition

    def _attribute(self, attribute: AttributeProto, context: _Context) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, context)
            case AttributeProto.TENSOR:
                return self._constant(files.read_tensor(attribute.t, self._file))
            case AttributeProto.SPARSE_TENSOR:
                array = files.read_sparse_tensor(attribute.sparse_tensor, self._file)
                return self._constant(array)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in attribute.strings)
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(attribute.ints or attribute.floats)
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.TYPE_PROTO:
                return self.describe(onnx.ValueInfoProto(type=attribute.tp), "type")
        raise UnsupportedError(f"attribute '{attribute.name}' has a type that is not supported")


def _maps(nodes: Iterable[OnnxNode]) -> dict[str, TensorInfo]:
    """The results of `ZipMap`, under each name that they have."""
    maps: dict[str, TensorInfo] = {}
    for node in (node for node in nodes if node.inputs and node.outputs):
        name = node.outputs[0]
        if node.op_type == "ai.onnx.ml.ZipMap":
            given = [x for x in node.attributes.values() if isinstance(x, tuple)]
            require(len(given) == 1, f"{node}: it needs one list of labels")
            labels = tuple(sorted(given[0]))
            maps[name] = TensorInfo(name, FLOAT32, (None, len(labels)), "maps", labels=labels)
        elif node.op_type == "Identity" and node.inputs[0] in maps:
            maps[name] = dataclasses.replace(maps[node.inputs[0]], name=name)
    return maps


def _sorted(block: Block) -> Block:
    """`block` with its nodes in topological order: that of the file, where it is valid."""
    defined, read, is_sorted = {*block.inputs, *block.constants}, set[str](), True
    for node in block.nodes:
        read.update(node.reads)
        for name in filter(None, node.outputs):
            require(name not in defined, f"'{name}' is defined twice")
            defined.add(name)
            is_sorted &= name not in read
    if is_sorted:
        return block
    graph = block.graph
    positions = {vertex: position for position, vertex in enumerate(graph)}
    if not nx.is_directed_acyclic_graph(graph):
        cycle = _some([str(node) for node, *_ in nx.find_cycle(graph)])
        raise ModelError(f"the graph has a cycle through {cycle}")
    order = nx.lexicographical_topological_sort(graph, positions.__getitem__)
    return dataclasses.replace(block, nodes=tuple(x for x in order if isinstance(x, OnnxNode)))


def _some(places: list[str], most: int = 4) -> str:
    rest = f" and {len(places) - most} more" if len(places) > most else ""
    return ", ".join(places[:most]) + rest
