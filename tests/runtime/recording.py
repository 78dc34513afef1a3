"""Runs a model on the recording device, which takes the GPU's way from selection to launches."""

from collections import Counter

import numpy as np

from onnx2cudnn._api import preparing
from onnx2cudnn._api.dispatch import Dispatcher
from onnx2cudnn._api.state_dispatch import StateDispatcher
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._ir.options import Options
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.state import StateRunner
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from onnx2cudnn._runtime.exchange import Exchange
from onnx2cudnn._runtime.executor import Executor, entry_of
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.storing import ProgramWriter
from onnx2cudnn._runtime.stored.programs import StoredPrograms


def _arrays(inputs):
    return {name: np.zeros(x, "f") if isinstance(x, tuple) else x for name, x in inputs.items()}


class _Exchange(Exchange):
    def hand_over(self, result, on_device, shared):
        return result if on_device else super().hand_over(result, on_device, shared)


class Recorder:
    def __init__(self, model, device=None, choices=None, members=None, **options):
        self.device = device = device or RecordingDevice()
        self._model, self._options = model, options
        stored = members and StoredPrograms(members)
        self.context = Context(
            device,
            lambda: Engine(
                load_model(model), Options(**options), device, choices or {}, None, stored
            ),
        )
        if stored:
            self.context.adopt(stored, members)
        self._dispatcher = Dispatcher(self.context, _Exchange(device), Options(**options), stored)

    @property
    def engine(self):
        return self.context.engine

    def reopened(self):
        """On a new device, with its programs as a compiled model holds them."""
        members = {
            name: np.frombuffer(x, "B") for name, x in ProgramWriter(self.engine).members({})
        }
        return Recorder(self._model, members=members, **self._options)

    def run(self, **inputs):
        """Takes shapes, for float32 zeros, or arrays. Gives how many events of each kind it took."""
        self.device.events.clear()
        self._dispatcher.run(_arrays(inputs))
        return Counter(event.kind for event in self.device.events)

    def run_on_device(self, **tensors):
        self.device.events.clear()
        return Executor(self.context).run(self.engine.model.main, tensors)

    def runner(self):
        return StateRunner(self.context, self.engine.state_specs.usual, None)

    def advance(self, runner, inputs):
        """One run of a state. Gives how many events of each kind it took."""
        self.device.events.clear()
        runner.checkpoint = StateDispatcher(self._dispatcher).run(runner, inputs).checkpoint
        return Counter(event.kind for event in self.device.events)

    def events(self, kind):
        return [event.subject for event in self.device.events if event.kind == kind]

    def variant(self, **inputs):
        return self.engine.variants.get((entry_of(self.engine.model.main, _arrays(inputs)), ()))

    def prepare(self, ranges):
        """Takes a least and a greatest size for each axis."""
        return preparing.prepare(self.context, ranges)
