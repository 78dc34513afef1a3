"""Random networks that reshape, transpose and roll their tokens between layers.

An axis is a list of factors. The factors "batch" and "length" are the input's first two sizes, which
a series of shapes changes.
"""

import math
import random

import numpy as np
import onnx

from tests.fuzzing.generated import Case
from tests.support import dims, parse


def from_seed(seed, most_steps=24):
    draw = random.Random(seed)
    network = _Network(draw)
    steps = [network.regroup] * 4 + [network.transpose] * 4 + [network.roll] * 2
    steps += [network.norm, network.project, network.add_residual, network.pick, network.attend]
    steps += [network.add_mirror_image]
    for _ in range(draw.randint(3, most_steps)):
        draw.choice(steps)()
    return network.case()


class _Network:
    def __init__(self, draw):
        self.draw, self.random = draw, np.random.default_rng(0)
        self.sizes = {"batch": draw.choice([1, 2, 3]), "length": draw.choice([1, 4, 5])}
        self.axes = [["batch"], ["length"]]
        self.axes += draw.choices([[2, 3], [4, 2], [1], [3]], k=draw.randrange(3))
        self.axes.append(draw.choice([[8], [2, 8], [3, 4]]))
        self.input_axes, self.x = self.axes, "x"
        self.lines = ["batch = Shape<end=1>(x)", "length = Shape<start=1, end=2>(x)"]
        self.constants, self.earlier = {}, [("x", self.axes)]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, *shape):
        array = self.random.standard_normal(shape) / math.sqrt(shape[0] if shape[1:] else 1)
        return self.constant(array.astype(np.float32))

    def emit(self, op, *operands):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {op}({', '.join(operands)})")
        return name

    def advance(self, x, axes=None):
        self.x, self.axes = x, axes or self.axes
        self.earlier.append((x, self.axes))

    def fixed_size(self, axis):
        """0 for an axis that changes with the input's shape."""
        return math.prod(0 if factor in self.sizes else factor for factor in self.axes[axis])

    def size(self, axis):
        size = self.constant([math.prod(factor for factor in axis if factor not in self.sizes)])
        for name in filter(self.sizes.__contains__, axis):
            size = self.emit("Mul", size, name)
        return size

    def regroup(self):
        draw, keeps_last = self.draw, self.draw.random() < 0.7
        factors = [factor for axis in self.axes[: -1 if keeps_last else None] for factor in axis]
        at = draw.randrange(len(factors) + 1)
        if draw.random() < 0.15 and self.sizes.keys().isdisjoint(factors[at : at + 2]):
            factors[at : at + 2] = factors[at : at + 2][::-1]  # which cuts across both
        axes = [[]]
        for factor in factors:
            axes += [[]] * (draw.random() < 0.6 and len(axes) < 6)
            axes[-1] = [*axes[-1], factor]
        axes = [axis for axis in axes if axis or draw.random() < 0.2] + self.axes[-1:] * keeps_last
        shape = self.emit("Concat<axis=0>", *map(self.size, axes))
        self.advance(self.emit("Reshape<allowzero=1>", self.x, shape), axes)

    def transpose(self):
        count = len(self.axes) - (self.draw.random() < 0.8)
        first = min(self.draw.randrange(2), count)
        moved = self.draw.sample(range(first, count), count - first)
        order = [*range(first), *moved, *range(count, len(self.axes))]
        moved = self.emit(f"Transpose<perm=[{dims(order)}]>", self.x)
        self.advance(moved, [self.axes[axis] for axis in order])

    def slice(self, axis, *bounds):
        start, end, step = (self.constant([n]) for n in bounds)
        return self.emit("Slice", self.x, start, end, self.constant([axis]), step)

    def roll(self):
        axis = self.draw.randrange(len(self.axes))
        if (size := self.fixed_size(axis)) > 1:
            shift = self.draw.randrange(1, size)
            pieces = self.slice(axis, shift, size, 1), self.slice(axis, 0, shift, 1)
            self.advance(self.emit(f"Concat<axis={axis}>", *pieces))

    def pick(self):
        """Every other element of an axis, from either end."""
        axis = self.draw.randrange(len(self.axes))
        if (size := self.fixed_size(axis)) > 1:
            start, end, step = self.draw.choice([(0, size, 2), (1, size, 2), (-1, -size - 1, -2)])
            count = len(range(size)[start:end:step])
            axes = [*self.axes[:axis], [count], *self.axes[axis + 1 :]]
            self.advance(self.slice(axis, start, end, step), axes)

    def norm(self):
        if (width := self.fixed_size(-1)) >= 8:
            affine = self.weight(width), self.weight(width)
            self.advance(self.emit("LayerNormalization", self.x, *affine))

    def project(self):
        if 0 < (width := self.fixed_size(-1)) <= 64:
            last = self.draw.choice([self.axes[-1], self.axes[-1], [8], [3, 8]])
            product = self.emit("MatMul", self.x, self.weight(width, math.prod(last)))
            self.advance(
                self.emit("Add", product, self.weight(math.prod(last))), [*self.axes[:-1], last]
            )

    def add_residual(self):
        other = self.draw.choice([x for x, axes in self.earlier if axes == self.axes])
        other = self.emit("Tanh", other) if self.draw.random() < 0.5 else other
        self.advance(self.emit("Add", *self.draw.sample([self.x, other], 2)))

    def add_mirror_image(self):
        """A residual that is a view, from before a norm."""
        before = self.emit("Tanh", self.x)
        self.advance(before)
        mirrored = self.slice(self.draw.randrange(len(self.axes)), -1, -(1 << 31), -1)
        self.norm()
        self.advance(self.emit("Add", self.x, mirrored))

    def attend(self):
        if (rank := len(self.axes)) < 3 or not 0 < (width := self.fixed_size(-1)) <= 64:
            return
        squashed = self.emit("Tanh", self.x)
        order = [*range(rank - 2), rank - 1, rank - 2]
        scores = self.emit(
            "MatMul", squashed, self.emit(f"Transpose<perm=[{dims(order)}]>", squashed)
        )
        heads = (self.draw.random() < 0.5 and self.fixed_size(-3)) or 1
        scale = self.random.uniform(0.5, 2, (heads, 1, 1)) / math.sqrt(width)
        weights = self.emit("Softmax", self.emit("Mul", scores, self.constant(np.float32(scale))))
        self.advance(self.emit("MatMul", weights, self.x))

    def inputs(self, sizes):
        shape = [math.prod(sizes.get(n, n) for n in axis) for axis in self.input_axes]
        return {"x": self.random.standard_normal(shape, np.float32)}

    def case(self):
        inputs, draw = self.inputs(self.sizes), self.draw
        also, _ = draw.choice(self.earlier)
        listing = "\n".join([*self.lines, f"y = Neg({self.x})", f"z = Neg({also})"])
        declared, outputs = f"float[{dims(inputs['x'].shape)}] x", draw.choice(["y", "y", "y z"])
        model = parse(declared, listing, outputs, **self.constants)
        for y in model.graph.output:
            y.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        series = [(2, 3), (1, 7), (0, 2), (5, 1), (3, 2)] if draw.random() < 0.4 else []
        later = tuple(self.inputs({"batch": batch, "length": length}) for batch, length in series)
        return Case(model, inputs, draw.choice(["fp32", "tf32", "fp16"]), listing, later)
