"""Thread pools that fit the cores which this process may use."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

# Eight threads that copy or convert arrays fill the memory bus.
COPYING, COMPILING = 8, 16


def thread_pool(most: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), most))
