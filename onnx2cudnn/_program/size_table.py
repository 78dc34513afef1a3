"""The table that a run in a bucket writes to the device, before its first kernel starts.

    | each size that a kernel reads, as an int64 | padding | each tensor map with such sizes |

A tensor map for the true sizes lets TMA give zeros around an image, and drop what lies beyond it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2cudnn._device.tensor_map import MAP_BYTES
from onnx2cudnn._ir.types import INT64, Array, TensorType, round_up


def map_offset(sizes: int, place: int) -> int:
    """In bytes, in a table that starts with so many sizes."""
    return round_up(sizes * INT64.itemsize, MAP_BYTES) + place * MAP_BYTES


def table_type(sizes: int, maps: int) -> TensorType:
    return TensorType(INT64, (map_offset(sizes, maps) // INT64.itemsize if maps else sizes,))


def with_maps(sizes: Array, maps: Sequence[bytes]) -> Array:
    head = sizes.tobytes().ljust(map_offset(len(sizes), 0), b"\0")
    return np.frombuffer(b"".join((head, *maps)), INT64) if maps else sizes
