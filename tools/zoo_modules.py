"""The networks of `zoo.py` that no library at hand defines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(512, 512, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._stage, (3, *widths), widths))
        wide, narrow = widths[:0:-1], widths[-2::-1]
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in zip(wide, narrow, strict=True)
        )
        self.merge = nn.ModuleList(map(self._stage, wide, narrow))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in (inputs, outputs):
            conv = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


class UNet3d(nn.Module):
    """As in medical segmentation: strided down, transposed up, with instance norms."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        strides = 1, *[2] * (len(widths) - 1)
        self.down = nn.ModuleList(map(self._stage, (1, *widths), widths, strides))
        rises = list(itertools.pairwise(widths[::-1]))
        self.up = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, stride=2) for a, b in rises)
        self.merge = nn.ModuleList(self._stage(2 * b, b, 1) for _, b in rises)
        self.head = nn.Conv3d(widths[0], 2, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width, step in ((inputs, stride), (outputs, 1)):
            conv = nn.Conv3d(width, outputs, 3, step, padding=1)
            layers += [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(x := stage(x))
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """Half of the channels pass through a chain of blocks, and every block's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.split, self.join = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.split(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.join(torch.cat(parts, 1))


class _PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.join = _unit(width, width // 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.narrow(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.join(torch.cat(parts, 1))


class Yolo(nn.Module):
    """A detector of YOLOv8s's sizes. It gives each cell's distances to its box, and its scores."""

    BINS, CLASSES = 16, 80

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> list[nn.Module]:
            return [_unit(width // 2, width, 3, 2), _CrossStage(width, width, depth, residual=True)]

        def head(inputs: int, width: int, outputs: int) -> nn.Module:
            last = nn.Conv2d(width, outputs, 1)
            return nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), last)

        self.fine = nn.Sequential(_unit(3, 32, 3, 2), *stage(64, 1), *stage(128, 2))
        self.middle = nn.Sequential(*stage(256, 2))
        self.coarse = nn.Sequential(*stage(512, 1), _PoolPyramid(512))
        self.necks = nn.ModuleList(map(_CrossStage, (768, 384, 384, 768), (256, 128, 256, 512)))
        self.shrink = nn.ModuleList(_unit(width, width, 3, 2) for width in (128, 256))
        self.boxes = nn.ModuleList(head(n, 64, 4 * self.BINS) for n in (128, 256, 512))
        self.scores = nn.ModuleList(head(n, 128, self.CLASSES) for n in (128, 256, 512))
        self.register_buffer("bins", torch.arange(self.BINS).float()[:, None])

    def forward(self, x: Tensor) -> Tensor:
        def doubled(x: Tensor) -> Tensor:
            return nn.functional.interpolate(x, scale_factor=2.0)

        coarse = self.coarse(middle := self.middle(fine := self.fine(x)))
        middle = self.necks[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.necks[1](torch.cat([doubled(middle), fine], 1))
        middle = self.necks[2](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.necks[3](torch.cat([self.shrink[1](middle), coarse], 1))
        boxes, scores = (
            torch.cat(
                [f(x).flatten(2) for f, x in zip(heads, (fine, middle, coarse), strict=True)], 2
            )
            for heads in (self.boxes, self.scores)
        )
        sides = boxes.reshape(boxes.shape[0], 4, self.BINS, -1).softmax(2)
        return torch.cat([(sides * self.bins).sum(2), scores.sigmoid()], 1)


def _perceptron(widths: Sequence[int], activation: nn.Module) -> list[nn.Module]:
    """An activation follows every layer but the last."""
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return [each for layer in layers for each in (layer, activation)][:-1]


class _DitBlock(nn.Module):
    """A transformer layer whose norms and residuals are modulated by a condition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.projections, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(*_perceptron((width, 4 * width, width), nn.GELU("tanh")))

    def attend(self, x: Tensor) -> Tensor:
        stacked = self.projections(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(*stacked.unbind())
        return self.merge(heads.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        settings = self.modulation(nn.functional.silu(condition)).unsqueeze(1).chunk(6, 2)
        for layer, (scale, shift, gate) in ((self.attend, settings[:3]), (self.mlp, settings[3:])):
            x = x + gate * layer(self.norm(x) * (1 + scale) + shift)
        return x


class Dit(nn.Module):
    """Eight blocks of the diffusion transformer DiT-XL/2."""

    WIDTH = 1152

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(4, self.WIDTH, 2, stride=2)
        self.blocks = nn.ModuleList(_DitBlock(self.WIDTH, heads=16) for _ in range(8))
        norm = nn.LayerNorm(self.WIDTH, 1e-6, elementwise_affine=False)
        self.head = nn.Sequential(norm, nn.Linear(self.WIDTH, 16))

    def forward(self, latent: Tensor, condition: Tensor) -> Tensor:
        x = self.patches(latent).flatten(2).transpose(1, 2)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x)


class _DeformableLayer(nn.Module):
    """Each head of each token samples a few points from every level, and takes their mean."""

    SIDES, WIDTH, HEADS, POINTS = (80, 40, 20), 256, 8, 4

    def __init__(self) -> None:
        super().__init__()
        width, samples = self.WIDTH, self.HEADS * len(self.SIDES) * self.POINTS
        self.offsets, self.shares = nn.Linear(width, 2 * samples), nn.Linear(width, samples)
        self.values, self.merge = nn.Linear(width, width), nn.Linear(width, width)
        self.mlp = nn.Sequential(*_perceptron((width, 1024, width), nn.ReLU()))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def attend(self, x: Tensor, anchors: Tensor) -> Tensor:
        offsets = self.offsets(x).unflatten(2, (self.HEADS, len(self.SIDES), self.POINTS, 2))
        grids = 2 * (anchors + offsets / 40) - 1
        levels, samples = self.values(x).split([side**2 for side in self.SIDES], 1), []
        for number, (level, side) in enumerate(zip(levels, self.SIDES, strict=True)):
            image = level.transpose(1, 2).reshape(-1, self.WIDTH // self.HEADS, side, side)
            grid = grids[:, :, :, number].transpose(1, 2).flatten(0, 1)
            samples.append(nn.functional.grid_sample(image, grid, align_corners=False))
        shares = self.shares(x).unflatten(2, (self.HEADS, -1)).softmax(3)
        shares = shares.transpose(1, 2).flatten(0, 1).unsqueeze(1)
        mixed = (torch.stack(samples, 3).flatten(3) * shares).sum(3)
        return self.merge(mixed.reshape(-1, self.WIDTH, x.shape[1]).transpose(1, 2))

    def forward(self, x: Tensor, anchors: Tensor) -> Tensor:
        x = self.norms[0](x + self.attend(x, anchors))
        return self.norms[1](x + self.mlp(x))


class DeformableEncoder(nn.Module):
    """Three layers of Deformable DETR's."""

    TOKENS, WIDTH = sum(side**2 for side in _DeformableLayer.SIDES), _DeformableLayer.WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_DeformableLayer() for _ in range(3))
        self.register_buffer("anchors", torch.rand(1, self.TOKENS, 1, 1, 1, 2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self.anchors)
        return x


class Dlrm(nn.Module):
    """A recommender: a bag of rows from each table, and the products of every pair of bags."""

    DENSE, TABLES, ROWS, BAG = 13, 26, 5000, 8

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        first, second = torch.tril_indices(self.TABLES + 1, self.TABLES + 1, -1)
        self.register_buffer("pairs", first * (self.TABLES + 1) + second)
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, width) for _ in range(self.TABLES))
        bottom, top = (self.DENSE, 512, 256, width), (width + len(first), 1024, 1024, 512, 256, 1)
        self.bottom = nn.Sequential(*_perceptron(bottom, nn.ReLU()), nn.ReLU())
        self.top = nn.Sequential(*_perceptron(top, nn.ReLU()), nn.Sigmoid())

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        x = self.bottom(dense)
        bags = [table(ids[:, number]).sum(1) * 0.1 for number, table in enumerate(self.tables)]
        features = torch.stack([x, *bags], 1)
        products = (features @ features.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([x, products[:, self.pairs]], 1))
