"""Opens and describes the session that a command works on."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx2cudnn._api.session import Session


@contextmanager
def open_session(
    model: str, output: Path | None = None, recompiles: bool = False, **options: Any
) -> Iterator[Session]:
    """A session that shows a progress bar, on a terminal, while its plans build.

    `output` is where the command is going to write. It is checked before anything slow starts.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from onnx2cudnn._api.overwriting import check_output
    from onnx2cudnn._api.session import Session

    if output:
        check_output(output, Path(model), recompiles)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("building plans")

    def show(built: int, total: int) -> None:
        bar.update(task, completed=built, total=total)
        if built < total:
            bar.start()
        else:
            bar.stop()

    try:
        with Session(model, progress=show if sys.stderr.isatty() else None, **options) as session:
            yield session
    finally:
        if bar.live.is_started:
            bar.stop()


def describe_device(session: Session) -> str:
    from onnx2cudnn._device.gpu import open_gpu

    if session.device == "cpu":
        return "cpu"
    return f"{session.device} ({open_gpu(int(session.device.removeprefix('cuda:'))).name})"
