"""Has ONNX Runtime's quantisers write a float model in each of their forms."""

import logging
import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *samples):
        self._left = iter(samples)

    def get_next(self):
        return next(self._left, None)


def quantised(model, form, samples=(), symmetric=False, **options):
    """`form` is "QDQ", "QOperator", "FP8" or "dynamic". Types are given by their names."""
    options = {name: QuantType[x] if name.endswith("_type") else x for name, x in options.items()}
    extra = {"ActivationSymmetric": symmetric, **options.pop("extra_options", {})}
    if form == "FP8":
        options |= dict.fromkeys(("activation_type", "weight_type"), QuantType.QFLOAT8E4M3FN)
        options |= {"calibrate_method": CalibrationMethod.Distribution}
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
            onnx.save(onnx.shape_inference.infer_shapes(model), source)
            if form == "dynamic":
                quantization.quantize_dynamic(source, path, **options)
            else:
                layout = QuantFormat.QOperator if form == "QOperator" else QuantFormat.QDQ
                reader = Samples(*samples)
                quantization.quantize_static(
                    source, path, reader, layout, extra_options=extra, **options
                )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
