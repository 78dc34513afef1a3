"""Puts predicted steps before the real NVRTC and the real cuDNN, with no GPU."""

import ctypes
import dataclasses
import functools
from pathlib import Path

from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.cudnn.translation import Translation, spellings
from onnx2cudnn._backends.effort import EFFORTS, GENERIC
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.ranking import Priority
from onnx2cudnn._device.target import H100
from onnx2cudnn._ir.options import Options
from onnx2cudnn._plan.prefix import at_capacity
from onnx2cudnn.cudnn import _engines, _library
from tests import compiling
from tests.inspection import engine_of, programs

# Why cuDNN could not be asked, for each time that a test wanted to. That test shows as skipped.
unasked = []
# What the running test's kernels are for. In a GPU's test, that is the GPU.
card = H100


@functools.cache
def h100():
    return _engines.described_device((Path(__file__).parent / "h100.json").read_text())


@functools.cache
def why_cudnn_cannot_be_asked():
    if not (version := _library.version()).startswith("9.19."):
        return f"tests/h100.json describes a GPU to cuDNN 9.19, and this is {version}"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "cuDNN's compiling engines need a libcuda, for which NVIDIA's link stub will do"
    return None


def variants(partition, effort):
    """The generated kernels that would be timed, or else the first that is in reserve."""
    request = Request(partition, card, Options(), effort)
    offered = [each for each in rank(request).candidates if each.family.variants]
    timed = [each for each in offered if each.priority is not Priority.FALLBACK] or offered[:1]
    return [kernel for each in timed for kernel in each.row.variants(request)]


def _partitions_on(backend, session, is_prepared=False):
    """As they are built: in a bucket, a partition is sized or else has a static stand-in."""
    found = [
        dataclasses.replace(step.partition, bucket=program.bucket, is_prepared=is_prepared)
        if step.serves == "sized"
        else at_capacity(step.partition, program.bucket)
        for program in programs(session)
        for step in program.steps
        if step.backend == backend
    ]
    return {partition.signature: partition for partition in found}.values()


def kernel_sources(session, efforts=(EFFORTS["off"], GENERIC), is_prepared=False):
    return {
        kernel.code
        for partition in _partitions_on("kernel", session, is_prepared)
        for effort in ([GENERIC] if partition.bucket else efforts)
        for last in variants(partition, effort)
        for kernel in (*last.earlier, last)
    }


def compile_kernels(session, efforts=(EFFORTS["off"], GENERIC), is_prepared=False):
    sources = kernel_sources(session, efforts, is_prepared)
    for source in sources:
        compiling.submit(source)
    return len(sources)


def ask_cudnn(session):
    """Raises `Refusal` if the rules sent cuDNN a partition that it has no engine for.

    Gives how many there were. Recurrent layers cannot be asked about.
    """
    partitions = [p for p in _partitions_on("cudnn", session) if p.kind != "rnn"]
    if partitions and (why := why_cudnn_cannot_be_asked()):
        unasked.append(why)
        return len(partitions)
    for partition in partitions:
        request = Request(partition, H100, engine_of(session).options, EFFORTS["off"])
        (fused,) = (each for each in rank(request).candidates if each.is_whole_cudnn)
        graph = Translation(partition, spellings(request)[0]).graph
        offered = _engines.engines(graph, h100(), exact=request.exact)
        assert any(fused.priority is Priority.COMPILED or not each.compiles for each in offered)
    return len(partitions)
