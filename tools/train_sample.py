"""Trains `models/digits.onnx`, and writes the held-out image `models/digit.npy`.

The data is the UCI Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak,
CC BY 4.0), as scikit-learn ships it. Needs PyTorch and scikit-learn.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

MODELS = Path(__file__).resolve().parent.parent / "models"
HELD_OUT = 360
EPOCHS = 30


def conv_norm(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_norm(1, 16)
        self.inner, self.outer = conv_norm(16, 16), conv_norm(16, 16)
        self.widen = conv_norm(16, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image).relu()
        x = (x + self.outer(self.inner(x).relu())).relu()
        x = self.widen(nn.functional.max_pool2d(x, 2)).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    labels = torch.tensor(digits.target)
    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images) - HELD_OUT).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    model.eval()
    right = model(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]
    print(f"{right.sum()} of {HELD_OUT} held-out images right; the sample is a {labels[-1]}")

    np.save(MODELS / "digit.npy", images[-1:].numpy())
    torch.onnx.export(
        model,
        (images[-1:],),
        MODELS / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
