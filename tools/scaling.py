"""Measures how loading and compiling grow with ten times the nodes. It needs no GPU.

    python -m tools.scaling [NAME]...

Time is the least CPU time of three tries, and memory is the peak that Python allocates.
"""

import gc
import sys
import time
import tracemalloc

from onnx2cudnn import Session
from tests.graph_shapes import SHAPES

FEW, MANY, MOST_GROWTH = 1_000, 10_000, 15


def compile_model(content):
    with Session(content, device="cpu", precision="fp16") as session:
        session.report()


def cost(model):
    content, seconds = model.SerializeToString(), []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        compile_model(content)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    compile_model(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def main():
    print(f"| Graph | {MANY:,} nodes | Time, against {FEW:,} | Memory, against {FEW:,} |")
    print("|---|---|---|---|")
    worst = 0
    for name in sys.argv[1:] or SHAPES:
        few, (seconds, peak) = cost(SHAPES[name](FEW)), cost(SHAPES[name](MANY))
        growth = seconds / few[0], peak / few[1]
        cells = name, f"{seconds:.2f} s, {peak / 1e6:.0f} MB", *(f"{n:.1f}x" for n in growth)
        print(f"| {' | '.join(cells)} |", flush=True)
        worst = max(worst, *growth)
    sys.exit(worst > MOST_GROWTH)


if __name__ == "__main__":
    main()
