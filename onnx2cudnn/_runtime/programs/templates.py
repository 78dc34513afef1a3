"""The symbolic templates of a model's segments, and the choice of which sizes become symbols."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx2cudnn._compile.generalise import DimRef, DimValues, SymbolicTemplate, dissect, generalise
from onnx2cudnn._compile.options import Options
from onnx2cudnn._compile.pipeline import Backends, Entry
from onnx2cudnn._importer.model import Block, Model
from onnx2cudnn._importer.state.spec import StateSpecs
from onnx2cudnn._importer.tracing.segment import Symbolic
from onnx2cudnn._ir.dims import Pin, Sizes

_MOST_FORMS, _MOST_TEMPLATES_OF_A_FORM = 512, 32
# Once a number has been pinned at this many values, it is not tried as a symbol again.
_PINS_TO_GIVE_UP = 3


class TemplateMatch(NamedTuple):
    """A template and its sizes for one entry. Both are None where no size could stay symbolic."""

    entry: Entry  # with its stop
    template: SymbolicTemplate | None
    sizes: Sizes | None
    pins: Mapping[DimRef, Pin]


@dataclass
class _History:
    """What the entries of one form have shown."""

    first: DimValues
    varied: set[DimRef] = field(default_factory=set)
    pinned_at: dict[tuple[DimRef, str], set[int]] = field(default_factory=lambda: defaultdict(set))
    given_up: dict[DimRef, Pin] = field(default_factory=dict)
    templates: deque[tuple[Symbolic, SymbolicTemplate, Mapping[DimRef, Pin]]] = field(
        default_factory=lambda: deque(maxlen=_MOST_TEMPLATES_OF_A_FORM)
    )


class Templates:
    """With tuning off it learns nothing from history, so that neither do results."""

    def __init__(
        self, model: Model, state_specs: StateSpecs, options: Options, backends: Backends
    ) -> None:
        self._state_specs = state_specs
        self._model, self._options, self._backends = model, options, backends
        self._learns = options.tune != "off"
        self._histories: OrderedDict[Hashable, _History] = OrderedDict()
        # By block and position, the nodes that are compiled for each size, and why.
        self._apart: WeakKeyDictionary[Block, dict[int, Mapping[DimRef, Pin]]] = WeakKeyDictionary()
        self.compiled = 0

    def fit(self, entry: Entry, symbolic: Symbolic) -> TemplateMatch:
        """`symbolic` is what the segment before says of the entry's sizes."""
        apart = self._apart.get(entry.block, {})
        if entry.position in apart:
            return TemplateMatch(
                entry._replace(stop=entry.position + 1), None, None, apart[entry.position]
            )
        history, numbers = self._history(entry)
        for given, known, pins in history.templates:
            if (self._learns or given == symbolic) and (sizes := known.fit(numbers)):
                return TemplateMatch(entry._replace(stop=known.entry.stop), known, sizes, pins)
        entry = entry._replace(stop=min((n for n in apart if n > entry.position), default=None))
        if self._learns:
            history.varied.update(n for n, size in numbers.items() if size != history.first[n])
        names = {
            number: str(number)
            for number in numbers
            if number.is_answer or number in history.varied
        }
        names |= self._open_dimensions(entry, numbers)
        names |= {DimRef(name, index): label for name, index, label in symbolic}
        tried = {n: names[n] for n in numbers if n in names and n not in history.given_up}
        setting = self._model.pool, self._options, self._backends
        template, pins = generalise(entry, tried, self._state_specs.lengths(entry.block), *setting)
        pins = {**history.given_up, **pins}
        if not template:
            return TemplateMatch(entry, None, None, pins)
        self.compiled += 1
        history.templates.appendleft((symbolic, template, pins))
        return TemplateMatch(entry, template, template.fit(numbers), pins)

    def learn(self, entry: Entry, pins: Mapping[DimRef, Pin]) -> None:
        """Takes note of an entry that has compiled, so that its pins are no fault of its shapes."""
        if not (pins and self._learns) or entry.position in self._apart.get(entry.block, ()):
            return
        history, numbers = self._history(entry)
        if self.set_apart(entry, {n: pin for n, pin in pins.items() if n in history.varied}):
            return
        for number, pin in pins.items():
            if number not in history.given_up:
                (values := history.pinned_at[number, pin.cause]).add(numbers[number])
                if len(values) == _PINS_TO_GIVE_UP:
                    history.given_up[number] = pin

    def set_apart(self, entry: Entry, pins: Mapping[DimRef, Pin]) -> bool:
        """Gives each node behind `pins` a segment to itself, so that the rest stays symbolic.

        False if there is no such node.
        """
        nodes = {
            pin.position: {number: pin}
            for number, pin in pins.items()
            if pin.position is not None and self._learns
        }
        self._apart.setdefault(entry.block, {}).update(nodes)
        if nodes:
            self._history(entry)[0].templates.clear()
        return bool(nodes)

    def _history(self, entry: Entry) -> tuple[_History, DimValues]:
        form, numbers = dissect(entry)
        if form not in self._histories:
            self._histories[form] = _History(numbers)
            if len(self._histories) > _MOST_FORMS:
                self._histories.popitem(last=False)
        self._histories.move_to_end(form)
        return self._histories[form], numbers

    def _open_dimensions(self, entry: Entry, numbers: DimValues) -> dict[DimRef, str]:
        if not (entry.block.whole is self._model.main or entry.block.caches) or entry.position:
            return {}
        declared = {info.name: info.shape for info in (*self._model.inputs, *self._model.defaulted)}
        names = {}
        for number in (number for number in numbers if number.owner in declared):
            shape = declared[str(number.owner)]
            if not isinstance(size := shape[number.place] if shape else None, int):
                names[number] = size or str(number)
        return names

    def clear(self) -> None:
        self._histories.clear()
        self._apart.clear()
