"""What one run at a time uses: the arena, and the programs that are bound to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary, WeakSet

from onnx2cudnn._device import nvtx
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._ir.segment import Incoming
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.binding import Binding, Bindings, graph_bytes, unbind
from onnx2cudnn._runtime.devices.base import Device, Memory
from onnx2cudnn._runtime.executable import Executable
from onnx2cudnn._runtime.kv_cache.store import KVCacheStore
from onnx2cudnn._runtime.loop_invariants import LoopInvariant, captured_inputs
from onnx2cudnn._runtime.stored.programs import StoredPrograms
from onnx2cudnn._runtime.weights import WeightStore

if TYPE_CHECKING:
    from onnx2cudnn._runtime.programs.engine import Engine

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

# An arena that must grow takes at least this, since each move makes every program bind anew.
_LEAST_GROWN_ARENA, _MOST_SPARE = 32 << 20, 256 << 20


class Context:
    """Owns the weights and the device memory that runs write to, and binds programs to them.

    The engine, which is the compiler, is started only when something needs it.
    """

    def __init__(self, device: Device, start_engine: Callable[[], Engine]) -> None:
        self.device, self.weights = device, WeightStore(device)
        self.started: Engine | None = None
        self._start_engine, self._starting = start_engine, threading.Lock()
        self._largest_arena = 0  # of the programs that are known to be coming
        self._arena: Memory | None = None
        self._bindings: Bindings = WeakKeyDictionary()
        self._invariants: dict[str, LoopInvariant] = {}
        self._stores: WeakSet[KVCacheStore] = WeakSet()
        self._spare_store: KVCacheStore | None = None

    @property
    def engine(self) -> Engine:
        if not self.started:
            with self._starting:
                self.started = self.started or self._start_engine()
        return self.started

    def adopt(self, stored: StoredPrograms, members: Mapping[str, Array]) -> None:
        stored.upload(members, self.device, self.weights)
        self._largest_arena = stored.arena_bytes

    def binding(self, variant: Executable, store: KVCacheStore | None = None) -> Binding:
        """The variant's program at its addresses. It lasts until another moves the arena."""
        bindings = store.bindings if store and variant.linked.caches else self._bindings
        if not (binding := bindings.get(variant.linked)):
            binding = bindings[variant.linked] = self._bind(variant, store)
        return binding

    def has_graph(self, variant: Executable, store: KVCacheStore | None) -> bool:
        """Whether its next run has nothing to upload, bind or build."""
        bindings = store.bindings if store and variant.linked.caches else self._bindings
        if binding := bindings.get(variant.linked):
            return bool(binding.graph or not binding.commands)
        return not variant.segment.computes

    @nvtx.ranged("upload and bind")
    def _bind(self, variant: Executable, store: KVCacheStore | None) -> Binding:
        program = variant.linked
        weights = (x.size * layout.dtype.itemsize for x, layout in program.weights)
        caches = (cache.nbytes for cache in program.caches)
        blocks = program.arena_bytes, graph_bytes(program), *weights, *caches
        self.device.budget.check_could_hold(blocks)
        arena = self._arena_of(program.arena_bytes, more_to_come=variant.is_generic)
        bases = [arena + offset for offset in program.offsets]
        bases += self.weights.addresses(program.weights)
        for position, base, nbytes in program.caches:
            source = variant.segment.sources[position]
            assert store and isinstance(source, Incoming)
            bases[base] = store.address(source.name, nbytes)
        invariants = {
            position: self._invariant(name, program.inputs[position].nbytes)
            for position, name in captured_inputs(variant.segment, variant.captures).items()
        }
        return Binding(self.device, program, bases, variant.eager_runs, invariants)

    def open_store(self) -> KVCacheStore:
        """Memory for a state's KV caches. The last one closed is reused, with its CUDA graphs."""
        store, self._spare_store = self._spare_store or self.new_store(), None
        return store

    def new_store(self) -> KVCacheStore:
        self._stores.add(store := KVCacheStore(self.device))
        return store

    def close_store(self, store: KVCacheStore | None) -> None:
        if self._spare_store:
            self._spare_store.close()
        self._spare_store = store

    def _arena_of(self, nbytes: int, more_to_come: bool) -> int:
        """The address of the arena, grown to `nbytes`."""
        had = self._arena.nbytes if self._arena else 0
        if not had and self.device.budget.has_room_for(2 * self._largest_arena):
            nbytes = max(nbytes, self._largest_arena)
        # Where more programs are to come, growing is better done now, while few are bound.
        if self._arena and (had < nbytes or (more_to_come and had < _LEAST_GROWN_ARENA)):
            ample = max(_grown(had, nbytes), _LEAST_GROWN_ARENA)
            if self.device.budget.has_room_for(2 * ample - had):
                nbytes = ample
            if had < nbytes:
                self._release_arena()
        self._arena = self._arena or self.device.reserve(nbytes)
        return self._arena.address

    def _invariant(self, name: str, nbytes: int) -> LoopInvariant:
        if name in self._invariants and (had := self._invariants[name].memory.nbytes) < nbytes:
            nbytes = _grown(had, nbytes)
            self._unbind()
            self._invariants.pop(name).memory.close()
        if name not in self._invariants:
            self._invariants[name] = LoopInvariant(self.device, nbytes)
        return self._invariants[name]

    def forget_invariants(self) -> None:
        for invariant in self._invariants.values():
            invariant.forget()

    def _unbind(self) -> None:
        """A CUDA graph holds addresses, so no memory can move while a program is bound."""
        unbind(self.device, self._bindings)
        for store in self._stores:
            store.unbind()

    def _release_arena(self) -> None:
        self._unbind()
        blocks = [self._arena, *(invariant.memory for invariant in self._invariants.values())]
        self._arena, self._invariants = None, {}
        for block in filter(None, blocks):
            block.close()

    def with_room(self, work: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        """Does `work`, a second time if the device ran out of memory that the session could free.

        Each shape's program has constants of its own, which add up. Programs stay cached, and
        upload what they need when they next run.
        """
        try:
            return work(*arguments)
        except OutOfMemory:
            had_arena = self._arena is not None or self._largest_arena
            self._largest_arena = 0
            self._release_arena()
            self.close_store(None)
            if self.started:
                self.started.stop_tuning()
            self.device.trim()
            if not self.weights.release() and not had_arena:
                raise
        return work(*arguments)

    def close(self) -> None:
        self._release_arena()
        for store in self._stores:
            store.close()
        if self.started:
            self.started.close()
        self.weights.close()
        self.device.close()


def _grown(had: int, needed: int) -> int:
    return max(needed, had + min(had // 2, _MOST_SPARE))
