"""Finds out by trial whether a row's results depend on the rows beside it.

Exporters merge the batch with other axes and index across it, so the graph alone does not tell.
"""

from __future__ import annotations

import numpy as np

from onnx2cudnn._errors import ModelError
from onnx2cudnn._ir.types import FLOAT32, FLOATS, Array, Shape
from onnx2cudnn._serving.rows import Arrays, NotBatchable, check_rows
from onnx2cudnn._session import Session

_OPEN_SIZE = 32  # suits a sequence, and an image that is halved five times
# Relative errors: between runs of one program, and between the programs of two batch sizes.
_SAME_PROGRAM, _OTHER_PROGRAM = 1e-4, 0.2


def made_up_row(session: Session, shapes: dict[str, Shape]) -> Arrays:
    """`shapes` are any that are known to suit the model. 0 and 1 are valid as tokens and masks."""
    random, row = np.random.default_rng(0), {}
    for info in session.inputs:
        declared = shapes.get(info.name) or info.shape or (1, _OPEN_SIZE)
        shape = 1, *(n if isinstance(n, int) else _OPEN_SIZE for n in declared[1:])
        dtype = FLOAT32 if info.dtype is None else info.dtype
        numbers = random.random(shape) if dtype in FLOATS else random.random(shape) < 0.7
        row[info.name] = numbers.astype(dtype)
    return row


def check_independence(session: Session, row: Arrays) -> None:
    """Runs `row` alone, between copies of itself, and between other rows."""
    random = np.random.default_rng(0)

    def results(before: Arrays | None = None, after: Arrays | None = None) -> Arrays:
        rows = [before, row, after] if before and after else [row]
        outputs = session.run({name: np.concatenate([x[name] for x in rows]) for name in row})
        check_rows(outputs, len(rows))
        return {name: y[len(rows) // 2] for name, y in outputs.items()}

    def varied(scale: float) -> Arrays:
        shuffled = {name: random.permuted(x) for name, x in row.items()}
        return {
            name: (x * scale).astype(x.dtype) if x.dtype in FLOATS else x
            for name, x in shuffled.items()
        }

    alone = results()
    try:
        among_copies = results(row, row)
    except ModelError as error:
        raise NotBatchable(f"it runs on one row, and fails on three: {error}") from None
    among_others = results(varied(3), varied(0.5))
    if name := _first_to_differ(among_others, among_copies, _SAME_PROGRAM):
        is_random = _first_to_differ(results(row, row), among_copies, _SAME_PROGRAM)
        cause = "from run to run" if is_random else "with the other rows"
        raise NotBatchable(f"a row of output {name!r} changes {cause}")
    floats = {name: y for name, y in alone.items() if y.dtype in FLOATS}
    if name := _first_to_differ(floats, among_copies, _OTHER_PROGRAM):
        raise NotBatchable(f"a row of output {name!r} changes with the size of the batch")


def _first_to_differ(got: Arrays, expected: Arrays, tolerance: float) -> str | None:
    return next((name for name in got if _differ(got[name], expected[name], tolerance)), None)


def _differ(got: Array, expected: Array, tolerance: float) -> bool:
    if got.shape != expected.shape:
        return True
    got, expected = (
        np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (got, expected)
    )
    return bool(np.linalg.norm(got - expected) > tolerance * np.linalg.norm(expected))
