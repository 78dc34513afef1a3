"""The symbolic templates of a model's segments, and the choice of which sizes become symbols."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx2cudnn._compile.generalise import SymbolicTemplate, generalise
from onnx2cudnn._compile.pipeline import Backends, Entry
from onnx2cudnn._importer.model import Block, Model
from onnx2cudnn._importer.state.spec import StateSpecs
from onnx2cudnn._ir.dims import Pin, Sizes
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.segment import Symbolic
from onnx2cudnn._program.domain import DimRef, DimValues, form_and_dims

_MOST_FORMS, _MOST_TEMPLATES_OF_A_FORM = 512, 32
# Once a size has been pinned at this many values, it is not tried as a symbol again.
_PINS_TO_GIVE_UP = 3


class TemplateMatch(NamedTuple):
    """A template and its sizes for one entry. Both are None where no size could stay symbolic."""

    entry: Entry  # with its stop
    template: SymbolicTemplate | None
    sizes: Sizes | None
    pins: Mapping[DimRef, Pin]


@dataclass
class _History:
    """What has been seen of the entries of one form, which differ only in sizes."""

    first: DimValues
    varied: set[DimRef] = field(default_factory=set)
    pinned_at: dict[tuple[DimRef, str], set[int]] = field(default_factory=lambda: defaultdict(set))
    given_up: dict[DimRef, Pin] = field(default_factory=dict)
    templates: deque[tuple[Symbolic, SymbolicTemplate, Mapping[DimRef, Pin]]] = field(
        default_factory=lambda: deque(maxlen=_MOST_TEMPLATES_OF_A_FORM)
    )


class Templates:
    """Finds or compiles the symbolic template for an entry.

    A size becomes a symbol if the model leaves it open, or once it has been seen to vary. With
    tuning off nothing is learnt from earlier runs, so that results do not depend on them.
    """

    def __init__(
        self, model: Model, state_specs: StateSpecs, options: Options, backends: Backends
    ) -> None:
        self._state_specs = state_specs
        self._model, self._options, self._backends = model, options, backends
        self._learns = options.tune != "off"
        self._histories: OrderedDict[Hashable, _History] = OrderedDict()
        # By block and position, the nodes that are compiled for each size, and why.
        self._isolated: WeakKeyDictionary[Block, dict[int, Mapping[DimRef, Pin]]] = (
            WeakKeyDictionary()
        )
        self.compiled = 0

    def match(self, entry: Entry, symbolic: Symbolic) -> TemplateMatch:
        """`symbolic` names the entry's sizes that were symbols in the segment before."""
        isolated = self._isolated.get(entry.block, {})
        if entry.position in isolated:
            return TemplateMatch(
                entry._replace(stop=entry.position + 1), None, None, isolated[entry.position]
            )
        history, dims = self._history(entry)
        for given, known, pins in history.templates:
            if (self._learns or given == symbolic) and (sizes := known.fit(dims)):
                return TemplateMatch(entry._replace(stop=known.entry.stop), known, sizes, pins)
        entry = entry._replace(stop=min((n for n in isolated if n > entry.position), default=None))
        if self._learns:
            history.varied.update(n for n, size in dims.items() if size != history.first[n])
        names = {dim: str(dim) for dim in dims if dim.is_answer or dim in history.varied}
        names |= self._open_dimensions(entry, dims)
        names |= {DimRef(name, index): label for name, index, label in symbolic}
        tried = {n: names[n] for n in dims if n in names and n not in history.given_up}
        setting = self._model.pool, self._options, self._backends
        template, pins = generalise(entry, tried, self._state_specs.lengths(entry.block), *setting)
        pins = {**history.given_up, **pins}
        if not template:
            return TemplateMatch(entry, None, None, pins)
        self.compiled += 1
        history.templates.appendleft((symbolic, template, pins))
        return TemplateMatch(entry, template, template.fit(dims), pins)

    def learn(self, entry: Entry, pins: Mapping[DimRef, Pin]) -> None:
        """Remembers the pins of an entry that has compiled, so as to avoid them next time."""
        if not (pins and self._learns) or entry.position in self._isolated.get(entry.block, ()):
            return
        history, dims = self._history(entry)
        if self.isolate(entry, {n: pin for n, pin in pins.items() if n in history.varied}):
            return
        for dim, pin in pins.items():
            if dim not in history.given_up:
                (values := history.pinned_at[dim, pin.cause]).add(dims[dim])
                if len(values) == _PINS_TO_GIVE_UP:
                    history.given_up[dim] = pin

    def isolate(self, entry: Entry, pins: Mapping[DimRef, Pin]) -> bool:
        """Gives each node behind `pins` a segment to itself, so that the rest stays symbolic.

        False if there is no such node.
        """
        nodes = {
            pin.position: {dim: pin}
            for dim, pin in pins.items()
            if pin.position is not None and self._learns
        }
        self._isolated.setdefault(entry.block, {}).update(nodes)
        if nodes:
            self._history(entry)[0].templates.clear()
        return bool(nodes)

    def _history(self, entry: Entry) -> tuple[_History, DimValues]:
        own, dims = form_and_dims(entry.signatures)
        form = entry.block, entry.position, own
        if form not in self._histories:
            self._histories[form] = _History(dims)
            if len(self._histories) > _MOST_FORMS:
                self._histories.popitem(last=False)
        self._histories.move_to_end(form)
        return self._histories[form], dims

    def _open_dimensions(self, entry: Entry, dims: DimValues) -> dict[DimRef, str]:
        if not (entry.block.whole is self._model.main or entry.block.caches) or entry.position:
            return {}
        declared = {info.name: info.shape for info in (*self._model.inputs, *self._model.defaulted)}
        names = {}
        for dim in (dim for dim in dims if dim.owner in declared):
            shape = declared[str(dim.owner)]
            if not isinstance(size := shape[dim.place] if shape else None, int):
                names[dim] = size or str(dim)
        return names

    def clear(self) -> None:
        self._histories.clear()
        self._isolated.clear()
