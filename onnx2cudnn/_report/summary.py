"""The few sentences that say what did and did not fuse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2cudnn._report.phrases import Record, counted, format_seconds


def summary(report: Record) -> list[str]:
    launched = [p for p in report["partitions"] if p["backend"] != "host"]
    on_cudnn = _on_cudnn(launched, report["options"]["prefer"])
    return [*_fusion(report, launched), *on_cudnn, *_time(report)]


def _time(report: Record) -> Iterator[str]:
    if "seconds" in report:
        total, overhead = (format_seconds(report[key]) for key in ("seconds", "overhead_seconds"))
        share = f", of which {overhead} go to copying, launching and waiting"
        yield f"A run takes {total}{share if report['overhead_seconds'] else ''}."


def _fusion(report: Record, launched: Sequence[Record]) -> Iterator[str]:
    fused = sum(len(p["nodes"]) > 1 and not p["helper"] for p in launched)
    yield (
        f"{counted(report['nodes'], 'ONNX node')} in {counted(len(launched), 'partition')} "
        f"on the GPU, {fused:,} of them fused from several nodes."
    )
    whole = sum(p["kind"] == "attention" for p in launched)
    if causes := [p["why_not_attention"] for p in launched if "why_not_attention" in p]:
        yield f"Attention fused: {whole} of {whole + len(causes)}. The first cause: {causes[0]}."
    elif whole:
        yield f"Attention fused: {whole} of {whole}."
    others = {
        "Copies": sum("why_copied" in p for p in launched),
        "Host round trips": sum(p.get("waits", False) for p in report["partitions"]),
    }
    if any(others.values()):
        yield " ".join(f"{name}: {count:,}." for name, count in others.items() if count)


def _on_cudnn(launched: Sequence[Record], prefer: str) -> Iterator[str]:
    own = [p for p in launched if p["backend"] == "cudnn"]
    seconds = sum(p.get("seconds", 0) for p in own)
    text = f"On cuDNN: {len(own):,} of {len(launched):,}"
    text += f", taking {format_seconds(seconds)}." if seconds else "."
    if prefer == "cudnn":
        yield f"{text} That is all that it accepts, as `--prefer cudnn` asks."
    else:
        yield f"{text} With `--prefer cudnn`, all that it accepts runs there."
