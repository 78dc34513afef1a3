"""Turns an engine's programs into members of a compiled model."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from onnx2cudnn._compile.generalise import SymbolicTemplate
from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._ir.dims import Scope
from onnx2cudnn._ir.interface import Interface
from onnx2cudnn._ir.segment import Segment
from onnx2cudnn._plan.planner import Built
from onnx2cudnn._program.domain import Domain, form_and_dims
from onnx2cudnn._program.linked import LinkedProgram
from onnx2cudnn._runtime.kv_cache.writes import WriteFinder
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.stored.codec import NotStorable, Writer
from onnx2cudnn._runtime.stored.programs import HEAP, INDEX, form_text
from onnx2cudnn._runtime.weights import LaidOut, arranged, as_bytes, digest, untransposed

_NO_WRITES = WriteFinder({}, (), (), ())


class ProgramWriter:
    """Takes the final programs of a model's runs and of its state, or raises `NotStorable`.

    From then on it needs the engine no more, so runs can go on while the weights are written.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._writer = engine, Writer()
        self._weights: dict[LaidOut, int] = {}
        self._segments: list[dict[str, Any]] = []
        self._programs: list[LinkedProgram] = []
        if not (device := engine.device.tuning_device):
            raise NotStorable("only a GPU can build them")
        self._add_exact()  # first, as they are preferred
        self._add_buckets()
        if not self._segments:
            raise NotStorable("none has been prepared")
        model, code = engine.model, device.machine_code(self._writer.sources)
        interface = Interface(model.inputs, model.defaulted, model.outputs, model.finite_outputs)
        self._index = {
            "interface": self._writer.record(interface),
            "segments": self._segments,
            "arena_bytes": max(x.arena_bytes for x in self._programs),
            "transfer_bytes": max(
                sum(end.nbytes for end in (*x.inputs, *x.outputs)) for x in self._programs
            ),
            "code": {key: self._writer.put(image) for key, image in code.items()},
        }
        self.libraries = sorted(self._writer.libraries)

    def _add_exact(self) -> None:
        engine = self._engine
        for variant in engine.variants:
            entry = variant.entry
            if engine.is_final(variant) and not variant.domain and engine.role_of(entry.block):
                form, dims = form_and_dims(entry.signatures)
                domain = Domain(entry.live, Scope((), ()), {}, dims, ())
                finder = engine.write_finder(variant) if entry.block.caches else _NO_WRITES
                programs: dict[Hashable, LinkedProgram] = {(): variant.linked}
                self._add(
                    entry, form, domain, variant.segment, finder, programs, variant.is_generic
                )

    def _add_buckets(self) -> None:
        buckets: dict[SymbolicTemplate, dict[Hashable, Built]] = defaultdict(dict)
        for template, key, built in self._engine.final_buckets():
            if self._engine.role_of(template.entry.block):
                buckets[template][key] = built
        for template, own in buckets.items():
            segment = template.compiled.segment
            finder = WriteFinder.of(template.compiled.graph, segment)
            programs = {key: built.linked for key, built in own.items()}
            is_generic = not any(built.effort.specialise for built in own.values())
            self._add(
                template.entry, template.form, template, segment, finder, programs, is_generic
            )

    def _add(
        self,
        entry: Entry,
        form: tuple[Hashable, ...],
        domain: Domain,
        segment: Segment,
        finder: WriteFinder,
        programs: Mapping[Hashable, LinkedProgram],
        is_generic: bool,
    ) -> None:
        writer, role = self._writer, self._engine.role_of(entry.block)
        if not role or entry.position or segment.end < len(entry.block.nodes):
            raise NotStorable(
                "a run needs the host between them, as for a loop or a computed shape"
            )
        slices = {key: writer.put_record(self._numbered(x)) for key, x in programs.items()}
        self._programs += programs.values()
        sizes = domain.live, domain.symbols, domain.fixed, domain.used_symbols
        self._segments.append(
            {
                "form": form_text(role, form),
                "is_generic": is_generic,
                "domain": writer.record(sizes),
                "content": writer.record((segment, finder, slices)),
                "scope": writer.scope(domain.scope),
            }
        )

    def _numbered(self, linked: LinkedProgram) -> LinkedProgram:
        """With each weight's place among all of the model's."""
        known = self._weights
        numbers: Any = [known.setdefault(untransposed(*x), len(known)) for x in linked.weights]
        return dataclasses.replace(linked, weights=numbers)

    def members(self, written: dict[str, str]) -> Iterator[tuple[str, bytes | memoryview]]:
        """Their names and contents. `written` names by digest those that the file has already."""
        places = {}
        for weight, array in arranged([*self._weights]):
            if (its_digest := digest(array)) not in written:
                written[its_digest] = f"weights/{self._weights[weight]}"
                yield written[its_digest], as_bytes(array)
            places[weight] = its_digest, written[its_digest]
        yield HEAP, memoryview(self._writer.heap)
        yield (
            INDEX,
            json.dumps(self._index | {"weights": [places[x] for x in self._weights]}).encode(),
        )
