"""The GPU that code is planned for, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx2cudnn._util.errors import DeviceError

POSE_AS = "ONNX2CUDNN_POSE_AS"


@dataclass(frozen=True)
class Target:
    name: str
    architecture: int  # the compute capability: 86 for 8.6
    multiprocessors: int
    shared_bytes: int  # the most that one block can opt in to
    l2_bytes: int
    most_clustered: int = 8  # the portable limit, which a small MIG slice lacks

    @property
    def has_bfloat16(self) -> bool:
        return self.architecture >= 80

    @property
    def has_tf32(self) -> bool:
        return self.architecture >= 80

    @property
    def has_async_copies(self) -> bool:
        return self.architecture >= 80

    @property
    def has_fp8(self) -> bool:
        return self.architecture >= 89

    @property
    def has_clusters(self) -> bool:
        return self.architecture >= 90

    @property
    def largest_cluster(self) -> int:
        """The most blocks in a thread block cluster."""
        return self.most_clustered if self.has_clusters else 1

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start while the one before it drains."""
        return self.architecture >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == 90

    def __str__(self) -> str:
        return f"sm_{self.architecture}"


# With no GPU to ask, predictions are for this one.
H100 = Target("NVIDIA H100", 90, multiprocessors=132, shared_bytes=227 << 10, l2_bytes=50 << 20)

CARDS = {
    "t4": Target("NVIDIA T4", 75, 40, 64 << 10, 4 << 20),
    "a100": Target("NVIDIA A100", 80, 108, 163 << 10, 40 << 20),
    "a10": Target("NVIDIA A10", 86, 72, 99 << 10, 6 << 20),
    "l4": Target("NVIDIA L4", 89, 58, 99 << 10, 48 << 20),
    "l40s": Target("NVIDIA L40S", 89, 142, 99 << 10, 96 << 20),
    "rtx4090": Target("NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 72 << 20),
    "h100": H100,
    "b200": Target("NVIDIA B200", 100, 148, 227 << 10, 126 << 20),
    "rtx5090": Target("NVIDIA GeForce RTX 5090", 120, 170, 99 << 10, 96 << 20),
}


def posing_as(card: str, real: Target) -> Target:
    """What a real GPU is planned as, to test another card's kernels on it."""
    if not (posed := CARDS.get(card.lower())):
        raise DeviceError(f"{POSE_AS} is {card!r}; choose from {', '.join(CARDS)}")
    features = "has_async_copies", "has_fp8", "has_clusters", "has_wgmma", "shared_bytes"
    if any(getattr(posed, feature) > getattr(real, feature) for feature in features):
        raise DeviceError(f"{real.name} cannot run the kernels of {posed.name}; unset {POSE_AS}")
    # The name keeps its tuning results apart from those of both cards.
    return replace(posed, name=f"{real.name} posing as {card.lower()}")
