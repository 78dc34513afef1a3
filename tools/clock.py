"""Times a call by the host's clock."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def median_seconds(
    run: Callable[[], object], duration: float = 0.3, between: Callable[[], object] = int
) -> float:
    """Over at least `duration` seconds and 20 calls, after five more. `between` is not timed."""
    for _ in range(5):
        run()
    times, deadline = [], time.perf_counter() + duration
    while len(times) < 20 or time.perf_counter() < deadline:
        between()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
