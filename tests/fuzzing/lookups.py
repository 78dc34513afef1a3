"""Random networks that gather or sample, and then rearrange, weigh, join and reduce what they found.

The first axis is the batch, which a series of shapes changes. `shape` holds the others.
"""

import math
import random

import numpy as np
import onnx

from tests.fuzzing.generated import Case
from tests.support import dims, parse

_SIZES = [1, 2, 3, 4, 5, 8, 16]


def from_seed(seed, most_steps=24):
    draw = random.Random(seed)
    network = _Network(draw)
    steps = [network.transpose, network.reshape, network.weigh, network.reduce] * 2
    steps += [network.look_up, network.join, network.squash, network.pad, network.cut]
    steps += [network.normalise, network.mirror, network.branch, network.resize]
    draw.choice([network.look_up, network.join, network.pad])()
    for _ in range(draw.randint(1, min(most_steps, 8))):
        if math.prod(network.shape) < 4096:
            draw.choice(steps)()
    return network.case()


class _Network:
    def __init__(self, draw):
        self.draw, self.random = draw, np.random.default_rng(0)
        self.x, self.shape = "x", draw.choices(_SIZES, k=draw.choice([1, 2, 3, 3]))
        self.input_shape, self.constants = self.shape, {}
        self.lines = ["batch = Shape<end=1>(x)"]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def emit(self, op, *operands):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {op}({', '.join(operands)})")
        return name

    def for_each_row(self, array):
        shape = self.emit("Concat<axis=0>", "batch", self.constant([*array.shape]))
        return self.emit("Expand", self.constant(array), shape)

    def lookup(self):
        """A function that emits one of a kind each time, and the shape that they all give."""
        draw, x, shape = self.draw, self.x, self.shape
        axis, sizes = draw.randrange(len(shape)), draw.choices(_SIZES[:-1], k=2)

        def indices(*counts):
            return self.random.integers(-shape[axis], shape[axis], counts)

        if len(shape) == 3 and draw.random() < 0.4:
            op = f'GridSample<padding_mode="{draw.choice(["zeros", "border"])}">'

            def grid():
                return self.for_each_row(np.float32(self.random.uniform(-1.1, 1.1, (*sizes, 2))))

            return lambda: self.emit(op, x, grid()), [shape[0], *sizes]
        if draw.random() < 0.3:
            op, found = (
                f"GatherElements<axis={axis + 1}>",
                [*shape[:axis], sizes[0], *shape[axis + 1 :]],
            )
            return lambda: self.emit(op, x, self.for_each_row(indices(*found))), found
        sizes = sizes[: 1 + (len(shape) < 4 and draw.random() < 0.6)]
        op, found = f"Gather<axis={axis + 1}>", [*shape[:axis], *sizes, *shape[axis + 1 :]]
        return lambda: self.emit(op, x, self.constant(indices(*sizes))), found

    def look_up(self):
        emit, self.shape = self.lookup()
        self.x = emit()

    def join(self):
        (emit, shape), count = self.lookup(), self.draw.randint(2, 4)
        axis = self.draw.randrange(len(shape))
        self.x = self.emit(f"Concat<axis={axis + 1}>", *(emit() for _ in range(count)))
        self.shape = [*shape[:axis], count * shape[axis], *shape[axis + 1 :]]

    def transpose(self):
        order = self.draw.sample(range(len(self.shape)), len(self.shape))
        self.x = self.emit(f"Transpose<perm=[0,{dims(n + 1 for n in order)}]>", self.x)
        self.shape = [self.shape[axis] for axis in order]

    def reshape(self):
        """Merges two axes, and may cut them elsewhere."""
        at = self.draw.randrange(len(self.shape))
        size = math.prod(self.shape[at : at + 2])
        first = self.draw.choice([n for n in range(1, size + 1) if size % n == 0])
        pieces = self.draw.choice([[size], [first, size // first]])
        self.shape = [*self.shape[:at], *pieces, *self.shape[at + 2 :]]
        self.x = self.emit("Reshape", self.x, self.constant([0, *self.shape]))

    def weigh(self):
        weights = self.random.uniform(0.5, 2, [self.draw.choice([1, n]) for n in self.shape])
        self.x = self.emit(
            self.draw.choice(["Mul", "Add"]), self.x, self.constant(np.float32(weights))
        )

    def squash(self):
        self.x = self.emit("Tanh", self.x)

    def pad(self):
        before, after = ([self.draw.choice([0, 0, 1, 8]) for _ in self.shape] for _ in range(2))
        self.x = self.emit("Pad", self.x, self.constant([0, *before, 0, *after]))
        self.shape = [*map(sum, zip(before, self.shape, after, strict=True))]

    def slice(self, axis, *bounds):
        start, end, step = (self.constant([n]) for n in bounds)
        return self.emit("Slice", self.x, start, end, self.constant([axis + 1]), step)

    def cut(self):
        axis, step = self.draw.randrange(len(self.shape)), self.draw.choice([1, 1, 2])
        start = self.draw.randrange(size := self.shape[axis])
        self.x = self.slice(axis, start, size, step)
        self.shape = [*self.shape[:axis], len(range(start, size, step)), *self.shape[axis + 1 :]]

    def mirror(self):
        axis = self.draw.randrange(len(self.shape))
        self.x = self.emit("Add", self.x, self.slice(axis, -1, -(1 << 31), -1))

    def normalise(self):
        gain = self.constant(np.float32(self.random.uniform(0.5, 2, self.shape[-1])))
        norm = "LayerNormalization<epsilon=0.1>", self.x, gain
        self.x = self.emit(*self.draw.choice([norm, ("Softmax", self.x)]))

    def resize(self):
        if len(self.shape) == 3:
            self.shape = [self.shape[0], *(2 * n for n in self.shape[1:])]
            self.x = self.emit('Resize<mode="linear">', self.x, '""', self.constant([1, 1, 2.0, 2]))

    def branch(self):
        """Siblings, which a product keeps apart from what joins them."""
        size = self.shape[-1]
        weights = self.constant(np.float32(self.random.standard_normal((size, size)) / size))
        siblings = (self.emit(op, self.x) for op in ("Tanh", "Abs", "Sin"))
        self.x = self.emit("Sum", *(self.emit("MatMul", x, weights) for x in siblings))

    def reduce(self):
        draw, rank = self.draw, len(self.shape)
        axes = draw.sample(range(rank), draw.randint(1, min(rank, 2)))
        keeps = len(axes) == rank or draw.random() < 0.5
        op = f"Reduce{draw.choice(['Sum', 'Sum', 'Mean', 'Max', 'Min'])}<keepdims={keeps:d}>"
        self.x = self.emit(op, self.x, self.constant([axis + 1 for axis in axes]))
        sizes = enumerate(self.shape)
        self.shape = [1 if axis in axes else n for axis, n in sizes if keeps or axis not in axes]

    def inputs(self, batch):
        return {"x": self.random.standard_normal((batch, *self.input_shape), np.float32)}

    def case(self):
        draw = self.draw
        inputs, listing = (
            self.inputs(draw.choice([1, 2, 7])),
            "\n".join([*self.lines, f"y = Neg({self.x})"]),
        )
        model = parse(f"float[{dims(inputs['x'].shape)}] x", listing, **self.constants)
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        later = tuple(map(self.inputs, (3, 4, 1, 9) if draw.random() < 0.4 else ()))
        return Case(model, inputs, draw.choice(["fp32", "fp16"]), listing, later)
