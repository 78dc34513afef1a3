"""How much time may be spent on building a partition."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from onnx2cudnn._ir.options import Tune

_MANY, _VERY_MANY = 20, 60  # different partitions that need generated kernels


@dataclass(frozen=True)
class Effort:
    """The autotuner's budget for one partition."""

    candidates: int  # plans of one family to offer for timing
    compilations: int  # how many of them cuDNN may compile, at about a second each
    specialise: bool = True  # whether kernels are compiled for these very sizes
    most_kernels: int | None = None  # generated variants, where many partitions need them
    is_tight: bool = False  # whether only the variants that are estimated near the best are timed

    @property
    def tunes(self) -> bool:
        return self.candidates > 1

    @property
    def is_exhaustive(self) -> bool:
        """Whether even a plan that seldom wins is worth the second that cuDNN takes to compile."""
        return self == EFFORTS["full"]

    def among(self, partitions: int) -> Effort:
        """The budget for each of so many that need kernels, as NVRTC parses one at a time."""
        if partitions <= _MANY or not self.most_kernels:
            return self
        is_tight = partitions > _VERY_MANY
        return dataclasses.replace(self, candidates=self.most_kernels, is_tight=is_tight)

    def among_buckets(self) -> Effort:
        """A smaller budget for a range: it takes hundreds of plans, and cuDNN compiles slowly."""
        return self if self.is_exhaustive else dataclasses.replace(self, compilations=1)


# Kernels take their sizes as arguments, so that a new shape seldom compiles anything.
GENERIC = Effort(1, 1, specialise=False)
EFFORTS: dict[Tune, Effort] = {
    "off": Effort(1, 1),
    "quick": Effort(6, 4, most_kernels=3),
    "full": Effort(24, 8),
}
