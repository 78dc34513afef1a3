"""A linked program at its addresses, and its CUDA graphs."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import Array
from onnx2cudnn._program.launch import Launch, Span
from onnx2cudnn._program.linked import Extent, LinkedProgram
from onnx2cudnn._program.size_table import with_maps
from onnx2cudnn._runtime.devices.base import Device, DeviceGraph, Tensor
from onnx2cudnn._runtime.loop_invariants import LoopInvariant

_MOST_GRAPHS_IN_PLACE = 8
_SIGHTINGS_FOR_A_GRAPH, _MOST_SIGHTED = 2, 64
_FEWEST_BYTES_IN_A_BUCKET = 4 << 20  # of a tensor that is used in place
_BYTES_OF_A_NODE = 8 << 10  # on the device, in a CUDA graph


def graph_bytes(program: LinkedProgram) -> int:
    return len(program.calls) * _BYTES_OF_A_NODE


class _InPlace(NamedTuple):
    """A CUDA graph that uses some of a caller's tensors where they are, and the ends that it leaves
    to be copied, by their positions."""

    graph: DeviceGraph
    inputs: Sequence[int]
    outputs: Mapping[int, Span]


class Binding:
    """A program with addresses for all its buffers, which launches it eagerly or as a CUDA graph.

    Inputs and outputs are copied to and from the arena, so that one graph serves any caller.

    Device tensors that keep coming at the same addresses, as caching allocators make them, get a
    graph of their own that reads and writes them in place. Buckets are many, so theirs do
    that only for large tensors.
    """

    def __init__(
        self,
        device: Device,
        program: LinkedProgram,
        bases: Sequence[int],
        eager_runs: int,
        invariants: Mapping[int, LoopInvariant],
    ) -> None:
        """`invariants` hold some of a loop body's inputs, by position, in place of the arena."""
        self._invariants, bases = invariants, list(bases)
        self._charges = [device.budget.charge(graph_bytes(program))]
        for position, invariant in invariants.items():
            bases[program.inputs[position].base] = invariant.memory.address
        # Not the program itself, which is the weak key that this is kept under.
        self._device, self._program, self._bases = device, dataclasses.replace(program), bases
        self.size_table = program.size_table and program.size_table.at(bases)
        self._sized_maps = [(x.at(bases).address, each) for x, each in program.sized_maps]
        self._tables: WeakKeyDictionary[Sizes, Array] = WeakKeyDictionary()
        self.inputs = [location.at(bases) for location in program.inputs]
        self._adjacent = {
            position
            for position, location in enumerate(program.inputs)
            if program.offsets[location.base] < program.adjacent_bytes
        }
        self.outputs = [location.at(bases) for location in program.outputs]
        self.commands = [*map(device.encode, self.launches())]
        self.graph: DeviceGraph | None = None
        self.graphs_in_place: dict[tuple[int, ...], _InPlace] = {}
        self._ends = [*program.inputs, *program.outputs]
        self._wanted_in_place = [
            not program.serves_bucket or (may and location.nbytes >= _FEWEST_BYTES_IN_A_BUCKET)
            for location, may in zip(self._ends, program.replaceable, strict=True)
        ]
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._eager_runs = eager_runs

    def launches(self) -> list[Launch]:
        """One for each step, as `commands` are."""
        return [call.at(self._bases) for call in self._program.calls]

    def table_for(self, extent: Extent) -> Array:
        """What a run writes to the `size_table`."""
        if not self._sized_maps:
            return extent.size_table
        if (table := self._tables.get(sizes := extent.sizes)) is None:
            maps = [self._device.encode_map(x.at(sizes), at) for at, x in self._sized_maps]
            table = self._tables[sizes] = with_maps(extent.size_table, maps)
        return table

    def run(
        self,
        inputs: Sequence[Tensor],
        to_host: bool,
        extent: Extent | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Sequence[Tensor]:
        """Runs it once. The results are new tensors, which stay on the device unless `to_host`.

        `meanwhile` is work for the host, between queueing the program and waiting for it.
        """
        device, types = self._device, (extent or self._program).output_types
        results: list[Tensor]
        if to_host:
            results = [np.empty(shape, dtype) for dtype, shape in types]
        else:
            results = [*map(device.allocate, types)]
        if to_host or not (in_place := self._in_place((*inputs, *results))):
            self._count_run()
            self._feed(inputs, range(len(inputs)), extent)
            for command in [self.graph] if self.graph else self.commands:
                command()
            transfers = [*zip(self.outputs, results, strict=True)]
        else:
            if extent or in_place.inputs:
                self._feed(inputs, in_place.inputs, extent)
            in_place.graph()
            transfers = [(span, results[position]) for position, span in in_place.outputs.items()]
        if meanwhile:
            meanwhile()
        if transfers:
            device.read(transfers)
        return results

    def _count_run(self) -> None:
        if self._eager_runs:
            self._eager_runs -= 1
        elif self.graph is None and self.commands:
            self.graph = self._device.graph(self.commands)

    def _feed(self, inputs: Sequence[Tensor], copied: Sequence[int], extent: Extent | None) -> None:
        together = [(self.size_table, self.table_for(extent))] if extent and self.size_table else []
        apart = []
        for position in copied:
            span, tensor = self.inputs[position], inputs[position]
            if position in self._invariants:
                self._invariants[position].hold(tensor)
            elif position in self._adjacent and isinstance(tensor, np.ndarray):
                together.append((span, tensor))
            else:
                apart.append((span, tensor))
        if together:
            self._device.write_adjacent(together)
        for span, tensor in apart:
            self._device.write(span, tensor)

    def _in_place(self, tensors: Sequence[Tensor]) -> _InPlace | None:
        wanted = itertools.compress(tensors, self._wanted_in_place)
        addresses = tuple([x._address if type(x) is DeviceArray else 0 for x in wanted])
        return self.graphs_in_place.get(addresses) or self._try_in_place(addresses)

    def _try_in_place(self, addresses: tuple[int, ...]) -> _InPlace | None:
        if not (self.graph and addresses) or len(self.graphs_in_place) == _MOST_GRAPHS_IN_PLACE:
            return None
        if not all(addresses) or any(address % BUFFER_ALIGNMENT for address in addresses):
            return None
        if len(self._sightings) > _MOST_SIGHTED:
            self._sightings.clear()
        self._sightings[addresses] += 1
        if self._sightings[addresses] < _SIGHTINGS_FOR_A_GRAPH:
            return None
        budget, nbytes = self._device.budget, graph_bytes(self._program)
        if not budget.has_room_for(nbytes):
            return None
        if in_place := self._build_in_place(addresses):
            self._charges.append(budget.charge(nbytes))
            self.graphs_in_place[addresses] = in_place
        return in_place

    def _build_in_place(self, addresses: Sequence[int]) -> _InPlace | None:
        device, program = self._device, self._program
        wanted = itertools.compress(itertools.count(), self._wanted_in_place)
        owners: dict[int, int] = {}  # by base, the end whose tensor stands in for it
        bases = list(self._bases)
        for end, address in zip(wanted, addresses, strict=False):
            if program.replaceable[end] and (base := self._ends[end].base) not in owners:
                owners[base], bases[base] = end, address
        commands = [
            device.encode(call.at(bases))
            if any(location.base in owners for location in (*call.reads, *call.writes))
            else command
            for call, command in zip(program.calls, self.commands, strict=True)
        ]
        if not (graph := device.graph(commands)):
            return None
        left, first = set(range(len(self._ends))) - set(owners.values()), len(program.inputs)
        outputs = {end - first: self._ends[end].at(bases) for end in left if end >= first}
        return _InPlace(graph, [end for end in left if end < first], outputs)

    def close(self) -> None:
        for graph in filter(None, (self.graph, *(x.graph for x in self.graphs_in_place.values()))):
            graph.close()
        self._charges.clear()


Bindings: TypeAlias = WeakKeyDictionary[LinkedProgram, Binding]


def unbind(device: Device, bindings: Bindings) -> None:
    """Closes them all once the device is idle, so that the memory that they use can be freed."""
    device.await_idle()
    closing = list(bindings.values())
    bindings.clear()
    for binding in closing:
        binding.close()
