"""Runs a model in PyTorch and in ONNX Runtime, each at its best."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

Module = Callable[..., torch.Tensor]
# By name, what ONNX Runtime's transformer optimiser calls it.
_TRANSFORMERS = {"bert": "bert", "bert512": "bert", "vit": "vit"}


class Runner(NamedTuple):
    run: Callable[[], object]  # once, and waits for the GPU
    output: Callable[[], Any]


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With channels last."""
    x = x.to(dtype) if x.is_floating_point() else x
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[x.ndim]) if x.ndim in formats else x


def for_pytorch(name: str, module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """A copy in `dtype`, with channels last."""
    layout = torch.channels_last_3d if name == "unet3d" else torch.channels_last
    original, module = module, copy.deepcopy(module).to(dtype).to(memory_format=layout)
    if name in ("llama", "qwen3"):
        # In 16 bits, the angles of late positions are off by up to a radian.
        module.model.rotary_emb = original.model.rotary_emb
    if name in ("vit", "llama", "qwen3", "wav2vec"):
        # When compiled, transformers makes up a mask that hides nothing. That can send
        # attention down PyTorch's unfused path. It makes none for an attention of another name.
        from transformers import AttentionInterface

        AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
        module.model.config._attn_implementation = "unmasked"
    return module


def compile_in_workers() -> None:
    """Otherwise `max-autotune` compiles its candidates on one core, at about a second each.

    In PyTorch 2.11 the workers use its own ptxas and their parent uses Triton's, so the parent
    finds none of their results in the cache. And it uses threads until the workers have started.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()
    AsyncCompile.wait_pool_ready()


def autotune_in_turns(turn: AbstractContextManager[object]) -> None:
    """Has PyTorch's compiler time a kernel only while no other process is timing one."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu

    def in_turn(launch: Callable[[], object], **options: Any) -> Any:
        calls = itertools.count()

        # A busy host lets the GPU run dry, and the launch is then timed too, which costs cuBLAS
        # most. A stall of a millisecond lets the host get ahead. Only the quickest call counts.
        def stalling() -> None:
            launch()
            if next(calls) % 8 == 1:
                torch.cuda._sleep(2_000_000)

        launch()  # which may compile
        with turn:
            return benchmark(stalling, **options)

    benchmarker.benchmark_gpu = in_turn


def _synchronised(launch: Callable[[], object]) -> Callable[[], object]:
    stream = torch.cuda.current_stream()
    return lambda: (launch(), stream.synchronize())


@contextmanager
def pytorch_graph(module: Module, inputs: list[torch.Tensor]) -> Iterator[Runner]:
    for _ in range(3):
        module(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [module(*inputs)]
    yield Runner(_synchronised(graph.replay), lambda: outputs[0])
    outputs.clear()
    graph.reset()


@contextmanager
def pytorch_eager(module: Module, inputs: list[torch.Tensor]) -> Iterator[Runner]:
    run = functools.partial(module, *inputs)
    yield Runner(_synchronised(run), run)


def has_onnxruntime() -> bool:
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def _folded(path: Path, batch: int) -> Path:
    """Makes constants of a rotation's sines, whose angles would be far off in fp16."""
    import onnxruntime

    options, folded = onnxruntime.SessionOptions(), path.with_stem("folded")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded)
    options.add_free_dimension_override_by_name("batch", batch)
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return folded


def for_onnxruntime(name: str, path: Path, batch: int) -> bytes:
    """In fp16, after the transformer optimiser where that applies."""
    import onnx
    from onnxruntime.transformers import float16, optimizer

    if name not in _TRANSFORMERS:
        path = _folded(path, batch) if name == "llama" else path
        return float16.convert_float_to_float16(onnx.load(path)).SerializeToString()
    fused = optimizer.optimize_model(
        str(path), _TRANSFORMERS[name], num_heads=12, hidden_size=768, opt_level=0
    )
    fused.convert_float_to_float16(keep_io_types=False)
    fused.topological_sort()
    fused.model.opset_import.add(domain="com.microsoft", version=1)
    return fused.model.SerializeToString()


def onnxruntime_settings(name: str) -> list[dict[str, int]]:
    """Those that may be its fastest."""
    if name == "lstm":
        return [{}]
    # A CUDA graph is refused if a node falls to the CPU.
    if name in (*_TRANSFORMERS, "llama", "wav2vec", "vae", "sdunet"):
        return [{"enable_cuda_graph": 1}, {}]
    return [{"enable_cuda_graph": 1, "prefer_nhwc": nhwc} for nhwc in (0, 1)]


def _on_cuda(model: bytes | Path, options: Any, settings: dict[str, int]) -> Any:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, options, [("CUDAExecutionProvider", settings)])
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise RuntimeError("ONNX Runtime fell back to the CPU")
    session.disable_fallback()
    return session


@contextmanager
def onnxruntime_bound(
    content: bytes, settings: dict[str, int], inputs: dict[str, torch.Tensor], shape: torch.Size
) -> Iterator[Runner]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for axis, size in zip(("batch", "length"), next(iter(inputs.values())).shape, strict=False):
        options.add_free_dimension_override_by_name(axis, size)
    session = _on_cuda(content, options, settings)
    fed = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    binding, output = session.io_binding(), torch.empty(shape, dtype=torch.half, device="cuda")
    for key, x in (*fed.items(), ("output", output)):
        bind = binding.bind_output if x is output else binding.bind_input
        dtype = np.dtype(str(x.dtype).removeprefix("torch.")).type
        bind(key, "cuda", 0, dtype, tuple(x.shape), x.data_ptr())
    torch.cuda.synchronize()
    yield Runner(functools.partial(session.run_with_iobinding, binding), lambda: output)


@contextmanager
def onnxruntime_default(path: Path, inputs: dict[str, np.ndarray]) -> Iterator[Runner]:
    session = _on_cuda(path, None, {})
    run = functools.partial(session.run, None, inputs)
    yield Runner(run, lambda: run()[0])
