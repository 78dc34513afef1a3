"""ONNX Runtime's settings. Most steer machinery that onnx2cudnn lacks, and are only kept."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NoReturn

from onnx2cudnn.ort import _exceptions


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(kw_only=True, slots=True, eq=False)
class _Settings:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise _exceptions.InvalidArgument(f"no entry {key!r} was added to these options")
        return self._entries[key]


@dataclass(kw_only=True, slots=True, eq=False)
class SessionOptions(_Settings):
    """`use_deterministic_compute` turns tuning off."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Shows `size` for the dimension in `get_inputs` and `get_outputs`."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Does nothing: every program is built for the sizes that it is fed."""

    def register_custom_ops_library(self, path: str, /) -> None:
        """Loads nothing. A model that uses one of the library's ops is refused."""

    def add_initializer(self, *_: object) -> NoReturn:
        raise _exceptions.NotImplemented(
            "weights cannot be given through SessionOptions; store them in the model, or beside it"
        )

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(kw_only=True, slots=True, eq=False)
class RunOptions(_Settings):
    """`terminate` refuses the runs that have not yet begun."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)


def _accept(*arguments: object, **keywords: object) -> None:
    """Does nothing: onnx2cudnn keeps no log, sends no telemetry, and finds its own libraries."""


set_default_logger_severity = set_default_logger_verbosity = _accept
enable_telemetry_events = disable_telemetry_events = preload_dlls = _accept
