"""Named tensors as the body of an HTTP request or reply: JSON, or NumPy's .npz."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2cudnn._http.bodies import check_size
from onnx2cudnn._http.protocol import Refusal
from onnx2cudnn._ir.types import Array
from onnx2cudnn._util.errors import InputError


@dataclass(frozen=True)
class Format:
    media_type: str
    decode: Callable[[bytes, int], dict[str, Any]]  # of a body, and the most that it may unpack to
    encode: Callable[[Mapping[str, Array]], bytes]


def format_of(body: bytes) -> Format:
    """By content, since clients such as curl label whatever they send as a form."""
    if body.startswith(b"PK"):
        return Format("application/x-npz", _decode_npz, _encode_npz)
    return Format("application/json", _decode_json, _encode_json)


def _decode_json(body: bytes, limit: int) -> dict[str, Any]:
    try:
        inputs = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is neither JSON nor an .npz file: {error}") from None
    if not isinstance(inputs, dict):
        raise InputError('the body must give inputs by name, as in {"x": [[1, 2]]}')
    return inputs


def _encode_json(outputs: Mapping[str, Array]) -> bytes:
    return json.dumps({name: output.tolist() for name, output in outputs.items()}).encode()


def _decode_npz(body: bytes, limit: int) -> dict[str, Any]:
    try:
        with np.load(io.BytesIO(body), allow_pickle=False) as archive:
            check_size(sum(member.file_size for member in archive.zip.infolist()), limit)
            return dict(archive)
    except Refusal:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy each have their own kinds
        raise InputError(f"the body is not an .npz file of numbers: {error}") from None


def _encode_npz(outputs: Mapping[str, Array]) -> bytes:
    # Not `np.savez`, which would take an output named "file" for its own argument.
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, output in outputs.items():
            is_numpys_own = output.dtype.type.__module__ == "numpy"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, output if is_numpys_own else output.astype(np.float32))
    return content.getvalue()
