"""Decides which requests may share a batch, from the analysis of the model's graph."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnx2cudnn._compile.analysis.independence import Finding, Verdict, analyse
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.types import FLOAT32, Shape, TensorType
from onnx2cudnn._serving.queue import rows_that_fit
from onnx2cudnn._serving.rows import Arrays, Form, NotBatchable
from onnx2cudnn._util.errors import Error

_OPEN_SIZE = 32  # suits a sequence, and an image that is halved five times
_MOST_FORMS, _MOST_VERDICTS = 4096, 64


class Terms(NamedTuple):
    """How requests of one form are batched."""

    most_rows: int
    # If the proof has preconditions: whether a request meets them. One that does not runs alone.
    admits: Callable[[Arrays], bool] | None


def likely_form(model: Model, shapes: Mapping[str, Shape]) -> Form:
    """A likely form of request, to check before any comes. `shapes` are known to suit the model."""
    form = []
    for info in model.inputs:
        declared = shapes.get(info.name) or info.shape or (1, _OPEN_SIZE)
        shape = tuple(n if isinstance(n, int) else _OPEN_SIZE for n in declared[1:])
        form.append((FLOAT32 if info.dtype is None else info.dtype, shape))
    return tuple(form)


class Admission:
    """Proves rows independent for each new form of request, as a proof holds for some sizes."""

    def __init__(self, model: Model, max_batch: int, assume_independent: bool) -> None:
        self._model, self._max_batch, self._assumes = model, max_batch, assume_independent
        self.terms: dict[Form, Terms] = {}  # what `judge` has given
        self._verdicts: deque[Verdict] = deque(maxlen=_MOST_VERDICTS)
        self._has_warned = False
        self._lock = threading.Lock()

    def judge(self, form: Form, stacklevel: int) -> Terms:
        """How to batch requests of this form. Raises if the model mixes their rows."""
        names = [info.name for info in self._model.inputs]
        types = {
            name: TensorType(dtype, (1, *shape))
            for name, (dtype, shape) in zip(names, form, strict=True)
        }
        with self._lock:
            verdict = self._verdict(types)
            _check(verdict)
            joins = verdict.finding is Finding.INDEPENDENT or self._assumes
            warns = not (joins or self._has_warned) and self._model_takes(types)
            self._has_warned |= warns
            if len(self.terms) == _MOST_FORMS:
                self.terms.clear()
            most = rows_that_fit(form, self._max_batch) if joins else 1
            self.terms[form] = terms = Terms(
                most, verdict.admits if verdict.preconditions else None
            )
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

    def _model_takes(self, types: Mapping[str, TensorType]) -> bool:
        """Sizes that the model refuses get the session's error, and say nothing of its rows."""
        main = self._model.main
        try:
            Tracer(ConstantPool()).trace(main, range(len(main.nodes)), types, ())
        except Error:
            return False
        return True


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
