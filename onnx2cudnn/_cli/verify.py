"""`onnx2cudnn verify`"""

from __future__ import annotations

import math
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from onnx2cudnn._cli import common, flags
from onnx2cudnn._cli.console import notice, print_json
from onnx2cudnn._util.printable import printable

if TYPE_CHECKING:
    from onnx2cudnn._ir.types import Array

_FORMAT = 1
_SYMPTOMS = {
    "overflow": "its {stored_as} result is not finite, and the exact one peaks at {exact_peak:.3g}",
    "drift": (
        "its result has error {error:.2e}, and its inputs at most {input_error:.2e}; "
        "its largest difference is {largest_difference:.3g}"
    ),
}
_UNLOCATED = {
    "elsewhere": [
        "No partition drifts: an exact evaluation of the same program differs as well.",
        "The reference may be for other inputs, or the model may draw random numbers, or magnify",
        "float32's own rounding, as quantised models do. If not, it is a bug in onnx2cudnn.",
    ],
    "unsteady": [
        "No partition drifts: run one step at a time, the model passes.",
        "Unless it draws random numbers, that is a bug in onnx2cudnn.",
    ],
}


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"{text} is not a finite number, 0 or above")


@click.command()
@flags.input_option
@click.option(
    "-e",
    "--expect",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A stored output to compare with, in the formats of -i.",
)
@flags.single_option(
    "--tolerance",
    type=_tolerance,
    metavar="T",
    help="The largest relative error of a whole output.  [default: by precision]",
)
@flags.single_option(
    "--atol",
    type=_tolerance,
    metavar="A",
    help="An element may be off by A + R x its reference.  [default: by precision and scale]",
)
@flags.single_option(
    "--rtol", type=_tolerance, metavar="R", help="See --atol.  [default: by precision]"
)
@click.option("--no-suggest", is_flag=True, help="Do not search for options that mend a mismatch.")
@flags.model_options
def verify(
    model: str,
    files: tuple[str, ...],
    expect: tuple[str, ...],
    tolerance: float | None,
    atol: float | None,
    rtol: float | None,
    no_suggest: bool,
    shapes: flags.Shapes,
    dims: flags.Dims,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare MODEL's outputs with a reference, and find where they go wrong.

    The reference is the stored outputs, else ONNX Runtime, else the CPU executor in fp32.
    """
    from rich.console import Console

    from onnx2cudnn._cli import arguments
    from onnx2cudnn._verify import verdict
    from onnx2cudnn._verify.tolerance import Tolerance, usual_tolerance

    warnings.filterwarnings("ignore", "output .* holds NaN")  # its advice is to run this command
    with common.open_session(model, **options) as session:
        if session._options.padding == "skip" and not expect:
            raise click.UsageError("the reference computes the padding; give --padding exact")
        inputs = session._dispatcher.accept(arguments.gather_inputs(session, files, shapes, dims))
        stored = arguments.stored_outputs(session, expect) if expect else None
        outputs = verdict.settled_outputs(session, inputs)
        source, expected = ("stored outputs", stored) if stored else _reference(model, inputs)
        precision = session._options.precision
        limits = Tolerance(usual_tolerance(precision, outputs), tolerance, atol, rtol)
        case = verdict.Case(model, session, inputs, expected, limits)
        rows = verdict.compare(case, outputs)
        passed, fault, suggestion = all(row["passed"] for row in rows), None, None
        if not passed:
            with Console(stderr=True).status("running step by step") as status:
                trace = verdict.follow(case, outputs)
                fault = verdict.locate(case, trace)
                if "partition" in fault and not no_suggest:
                    suggestion = verdict.suggest(case, trace, status.update)
    result = {
        "format": _FORMAT,
        "passed": passed,
        "device": common.describe_device(session),
        "precision": precision,
        "reference": source,
        "tolerance": limits.largest_error,
        "atol": atol,
        "rtol": rtol,
        "outputs": rows,
        "fault": fault,
        "suggestion": suggestion and suggestion | {"flags": _flags(suggestion)},
    }
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(map(printable, _lines(result, searched=not no_suggest))))
    click.get_current_context().exit(0 if passed else 1)


def _reference(model: str, inputs: Mapping[str, Any]) -> tuple[str, dict[str, Array]]:
    from onnx2cudnn._api.inputs import flattened
    from onnx2cudnn._verify import reference

    try:
        source, outputs = reference.from_onnxruntime(model, inputs)
    except reference.Unavailable as reason:
        notice(f"{reason}\n  the CPU executor stands in, and shares any fault in import")
        source, outputs = reference.from_cpu_executor(model, inputs)
    return source, flattened(outputs)


def _flags(suggestion: Mapping[str, Any]) -> list[str]:
    kept = (word for name in suggestion["keep_fp32"] for word in ("--keep-fp32", name))
    return ["--precision", suggestion["precision"], *kept]


def _quoted(word: str) -> str:
    """For a shell, with no control character on the way through the terminal."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _lines(result: Mapping[str, Any], searched: bool) -> Iterator[str]:
    given = [f"{key} {result[key]:g}" for key in ("atol", "rtol") if result[key] is not None]
    title = "{precision} on {device}, against {reference}; tolerance {tolerance:g}".format(**result)
    yield ", ".join([title, *given])
    yield ""
    width = max((len(printable(row["name"])) for row in result["outputs"]), default=0)
    for row in result["outputs"]:
        label = f"{'ok  ' if row['passed'] else 'FAIL'}  {printable(row['name']):{width}}"
        for line in _output_lines(row, by_element=bool(given or row["wrong_elements"])):
            yield f"{label}  {line}"
            label = " " * len(label)
    if not (fault := result["fault"]):
        return
    yield ""
    if "partition" not in fault:
        yield from _UNLOCATED[fault["kind"]]
        return
    yield from _fault_lines(fault)
    if suggestion := result["suggestion"]:
        yield ""
        yield f"With these flags it was run again, and passed with error {suggestion['error']:.2e}:"
        yield f"  {' '.join(map(_quoted, suggestion['flags']))}"
    elif searched:
        yield ""
        yield "Neither --keep-fp32 nor --precision fp32 mends it."


def _output_lines(row: Mapping[str, Any], by_element: bool) -> Iterator[str]:
    from onnx2cudnn._verify.tolerance import rounded_up

    if row["problem"]:
        yield row["problem"]
        return
    numbers = _with_infinities(row)
    passing = "--tolerance {passing_tolerance:g}".format(**numbers)
    if by_element:
        passing = f"--tolerance {rounded_up(numbers['error']):g} "
        passing += "--atol {passing_atol:g} --rtol {passing_rtol}".format(**numbers)
    measures = "error {error:.2e}, largest difference {largest_difference:.3g}".format(**numbers)
    yield f"{measures}; passes with {passing}"
    if worst := row["worst_element"]:
        count = f"; wrong elements: {row['wrong_elements']:,}" if row["wrong_elements"] else ""
        where = "worst at {index}: {value:.7g}, and the reference has {reference:.7g}"
        yield where.format(**_with_infinities(worst)) + count


def _with_infinities(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has null in their place."""
    return {key: math.inf if x is None else x for key, x in fields.items()}


def _fault_lines(fault: Mapping[str, Any]) -> Iterator[str]:
    partition = fault["partition"]
    ops = " + ".join(partition["ops"])
    yield f"First to {fault['kind']}: partition {partition['id']}, {ops} on {partition['backend']}"
    yield f"  {_SYMPTOMS[fault['kind']].format(**_with_infinities(fault))}"
    for position, name in enumerate(partition["nodes"]):
        yield f"  {'' if position else 'nodes:':6} {name}"
