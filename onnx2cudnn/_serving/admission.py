"""Decides which requests may share a batch, from the analyses of the model's graph."""

from __future__ import annotations

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from onnx2cudnn._backends.capabilities import RankedBackends
from onnx2cudnn._compile.analysis.independence import Finding, Verdict, analyse
from onnx2cudnn._compile.padding import Axes, RequestPadding, find_padding
from onnx2cudnn._device.target import H100
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOAT32, Shape, TensorType
from onnx2cudnn._serving.buffers import MOST_BYTES
from onnx2cudnn._serving.rows import Arrays, NotBatchable, Signature
from onnx2cudnn._util.errors import Error

_OPEN_SIZE = 32  # suits a sequence, and an image that is halved five times
_MOST_SIGNATURES, _MOST_VERDICTS = 4096, 64
# So many positions of padding cost an encoder about as much as one more launch of it does.
_FREE_PADDING = 4096
# So many batches keep every stage busy: one fills, one uploads and one computes.
FEW_BATCHES = 3
MOST_BATCH_BYTES = MOST_BYTES // FEW_BATCHES


class Terms(NamedTuple):
    """How requests of one signature are batched."""

    types: Mapping[str, TensorType]  # in the model's order
    rows: int
    row_bytes: int
    most_rows: int  # in a batch
    kind: Hashable  # requests of one kind can be joined
    # If the proof has preconditions: whether a request meets them. One that does not runs alone.
    admits: Callable[[Arrays], bool] | None
    padding: RequestPadding | None = None  # which joins it with requests of other lengths
    length: int = 0
    free_padding: float = 0  # the positions of it that a batch may have at almost no cost

    def unpadded(self) -> Terms:
        form = tuple((dtype, shape[1:]) for dtype, shape in self.types.values())
        return self._replace(kind=form, padding=None, length=0)


def likely_signature(model: Model, shapes: Mapping[str, Shape]) -> Signature:
    """A likely request, to check before any comes. `shapes` are known to suit the model."""
    signature = []
    for info in model.inputs:
        declared = shapes.get(info.name) or info.shape or (1, _OPEN_SIZE)
        shape = tuple(n if isinstance(n, int) else _OPEN_SIZE for n in declared[1:])
        signature.append((info.name, FLOAT32 if info.dtype is None else info.dtype, (1, *shape)))
    return tuple(signature)


class Admission:
    """Proves rows independent for each new request, as a proof holds only for some sizes."""

    def __init__(
        self, model: Model, max_batch: int, assume_independent: bool, packs: Callable[[], bool]
    ) -> None:
        """Where the session `packs`, padding that no output shows is not computed."""
        self._packs = packs
        self._model, self._max_batch, self._assumes = model, max_batch, assume_independent
        self.terms: dict[Signature, Terms] = {}  # what `judge` has given
        self._paddings = _Paddings(model)
        self._verdicts: deque[Verdict] = deque(maxlen=_MOST_VERDICTS)
        self._has_warned = False
        self._lock = threading.Lock()

    def judge(self, signature: Signature, stacklevel: int) -> Terms:
        """How to batch such requests, which suit the model. Raises if it mixes their rows."""
        given = {name: TensorType(dtype, shape) for name, dtype, shape in signature}
        given = {info.name: given[info.name] for info in self._model.inputs}
        types = {name: TensorType(dtype, (1, *shape[1:])) for name, (dtype, shape) in given.items()}
        row_bytes = sum(type.nbytes for type in types.values())
        with self._lock:
            verdict = self._verdict(types)
            _check(verdict)
            joins = verdict.finding is Finding.INDEPENDENT or self._assumes
            warns = not (joins or self._has_warned) and _takes(self._model, types)
            self._has_warned |= warns
            most = min(self._max_batch, MOST_BATCH_BYTES // max(row_bytes, 1)) if joins else 1
            admits = verdict.admits if verdict.preconditions else None
            terms = Terms(
                given, signature[0][2][0], row_bytes, max(most, 1), None, admits
            ).unpadded()
            if most > 1 and (found := self._paddings.find(types)):
                padding, length = found
                is_free = self._packs() and not any(padding.outputs.values())
                free = math.inf if is_free else _FREE_PADDING
                terms = terms._replace(
                    kind=padding, padding=padding, length=length, free_padding=free
                )
            if len(self.terms) == _MOST_SIGNATURES:
                self.terms.clear()
            self.terms[signature] = terms
        if warns:
            warnings.warn(
                "requests run one at a time, since the model's rows cannot be shown to be "
                f"independent: {verdict.reason}\n"
                "  if no row's results depend on another row, pass assume_independent=True",
                RuntimeWarning,
                stacklevel=stacklevel + 1,
            )
        return terms

    def after_fork(self) -> None:
        self._lock = threading.Lock()  # the thread that held it is not in the child

    def _verdict(self, types: Mapping[str, TensorType]) -> Verdict:
        verdict = next((x for x in self._verdicts if x.holds_for(types)), None)
        if not verdict:
            verdict = analyse(self._model, types, dict.fromkeys(types, 0), self._max_batch)
            self._verdicts.appendleft(verdict)
        return verdict


def _takes(model: Model, types: Mapping[str, TensorType]) -> bool:
    """Sizes that the model refuses get the session's error, and say nothing of the model."""
    try:
        Tracer(ConstantPool()).trace(model.main, range(len(model.main.nodes)), types, ())
    except Error:
        return False
    return True


class _Paddings:
    """The ways of padding that have been proved. A request's length is its first open size."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._proved: deque[tuple[object, RequestPadding]] = deque(maxlen=_MOST_VERDICTS)
        self._unproved: set[Hashable] = set()  # axes, which are not tried again at other sizes

    def find(self, row: Mapping[str, TensorType]) -> tuple[RequestPadding, int] | None:
        axes, length = self._axes_of_length(row)
        if not length:
            return None
        rest = [
            (dtype, [None if axis in axes[name] else size for axis, size in enumerate(shape)])
            for name, (dtype, shape) in row.items()
        ]
        for other, padding in self._proved:
            if other == rest and padding.holds_for(length):
                return padding, length
        if (pattern := tuple(axes.values())) in self._unproved or not _takes(self._model, row):
            return None
        # What is proved holds on any device. This one's kernels only recognise the most attention.
        backends = RankedBackends(H100, Options(precision="fp16"))
        if not (found := find_padding(self._model, row, axes, length, backends)):
            self._unproved.add(pattern)
            return None
        self._proved.appendleft((rest, found))
        return found, length

    def _axes_of_length(self, row: Mapping[str, TensorType]) -> tuple[Axes, int]:
        """Each input's first open axis where that has the length, and any that share its name."""
        axes, length = {}, None
        for info in self._model.inputs:
            shape = row[info.name].shape
            declared = info.shape or (None,) * len(shape)
            opened = [i for i, size in enumerate(declared) if i and not isinstance(size, int)]
            length = shape[opened[0]] if opened and length is None else length
            alike = (
                i for i in opened if i == opened[0] or declared[i] == (declared[opened[0]] or 0)
            )
            axes[info.name] = tuple(i for i in alike if shape[i] == length)
        return axes, length or 0


def _check(verdict: Verdict) -> None:
    if verdict.finding is Finding.MIXED:
        raise NotBatchable(verdict.reason)
    for name, axis in verdict.output_axes.items():
        if axis != 0:
            where = (
                "no axis with one position for each row" if axis is None else f"them on axis {axis}"
            )
            raise NotBatchable(
                f"output {name!r} must have the rows on its first axis, and has {where}"
            )
