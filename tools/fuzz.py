"""Runs many seeded cases on worker processes, and reports each wrong result, crash and hang.

    python -m tools.fuzz graphs --count 20000
    python -m tools.fuzz graphs --device cuda --count 1000 --processes 14
    python -m tools.fuzz plans    # the same graphs before NVRTC and cuDNN, with no GPU
    python -m tools.fuzz ops      # each op on constant, strided and retyped operands
    python -m tools.fuzz models   # damaged models, on the CPU
    python -m tools.fuzz compiled # damaged compiled files, on the CPU

A worker that fails on a GPU is replaced. A seed fixes its case,
so `--first SEED --count 1` repeats one.
"""

import argparse
import collections
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import resource
import sys
import time
import traceback
from functools import partial

# How a generated graph is built, by its seed modulo 100. With open shapes it runs on the kernels
# that serve a new shape. Tuning and cuDNN's own compiling take seconds, and so get small shares.
BUILDS = {
    "fixed shapes": (54, {}),
    "open shapes": (38, {"open_shapes": True}),
    "prefer cudnn": (5, {"prefer": "cudnn"}),
    "tuned": (3, {"tune": "quick"}),
}


def graph_trial(seed, device, offline=False):
    """A trial is a label, a description, and a function that raises or gives a verdict."""
    from tests import differential, generated

    build = [name for name, (share, _) in BUILDS.items() for _ in range(share)][seed * 37 % 100]
    case = generated.from_seed(seed)
    run = differential.build_offline if offline else partial(differential.compare, device=device)
    return build, repr(case), partial(run, case, **BUILDS[build][1])


def op_trial(seed, device):
    from tests import consensus, variants

    kind, *case = variants.variant(seed)
    judge = partial(consensus.judge_variant, *case, device, open_shapes=seed % 2)
    return kind, consensus.describe(*case), judge


def file_trial(seed, device, compiled=False):
    from tests import consensus, mutation

    kind, *case = (mutation.compiled_mutant if compiled else mutation.mutant)(seed)
    # A damaged size may ask for any amount of memory, and must then get an error.
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    return kind, consensus.describe(*case[:2]), partial(consensus.judge_file, *case)


TRIALS = {
    "graphs": graph_trial,
    "plans": partial(graph_trial, offline=True),
    "ops": op_trial,
    "models": file_trial,
    "compiled": partial(file_trial, compiled=True),
}


def work(connection, kind, device, patience):
    faulthandler.enable()
    connection.send(None)
    for seed in iter(connection.recv, None):
        faulthandler.dump_traceback_later(patience, exit=True)
        label = "not made"
        try:
            label, description, run = TRIALS[kind](seed, device)
            connection.send(f"{label}\n{description}")
            connection.send((label, run(), None))
        except Exception:
            connection.send((label, "FAILED", traceback.format_exc()))
            if device != "cpu":  # a fault on the GPU spoils the whole process
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        arguments = theirs, options.kind, options.device, options.patience
        self.process = context.Process(target=work, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.seed, self.description = None, ""

    def stop(self):
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def outcomes(options):
    """Gives each trial's seed, description, label, verdict and complaint, as they end."""
    seeds = collections.deque(range(options.first, options.first + options.count))
    workers = [Worker(options) for _ in range(min(options.processes, options.count))]
    deadline = time.monotonic() + options.seconds
    try:
        while workers and time.monotonic() < deadline:
            ready = multiprocessing.connection.wait([w.connection for w in workers], timeout=1)
            for worker in [w for w in workers if w.connection in ready]:
                spoilt = False
                try:
                    message = worker.connection.recv()
                except (EOFError, ConnectionError):
                    worker.process.join(10)
                    if worker.seed is None:
                        sys.exit("a worker could not start")
                    # A worker that runs out of patience prints its stack, and exits with 1.
                    status, spoilt = worker.process.exitcode, True
                    message = "worker", "HUNG" if status == 1 else "CRASHED", f"status {status}"
                if isinstance(message, str):
                    worker.description = message
                    continue
                if message:
                    yield worker.seed, worker.description, *message
                    spoilt |= bool(message[2]) and options.device != "cpu"
                if seeds and not spoilt:
                    worker.seed, worker.description = seeds.popleft(), ""
                    with contextlib.suppress(ConnectionError):  # its end shows at the next read
                        worker.connection.send(worker.seed)
                else:
                    worker.stop()
                    workers.remove(worker)
                    workers += [Worker(options)] if seeds else []
        if unfinished := sorted(w.seed for w in workers if w.seed is not None):
            print(f"time ran out during seeds {unfinished}")
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.stop()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=TRIALS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--patience", type=float, default=120, help="seconds that make a hang")
    options = parser.parse_args()
    if options.device != "cpu" and options.kind not in ("graphs", "ops"):
        parser.error(f"{options.kind} runs only on the CPU")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    start, tally, failed = time.monotonic(), collections.Counter(), []
    for seed, description, label, verdict, complaint in outcomes(options):
        tally[label, verdict] += 1
        if complaint:
            failed.append(seed)
            again = f"{options.kind} --device {options.device} --first {seed} --count 1"
            print(f"\n{verdict}: python -m tools.fuzz {again}")
            print(description, complaint, sep="\n", flush=True)
        if tally.total() % 1000 == 0:
            print(f"{tally.total()} run, {len(failed)} failed", file=sys.stderr, flush=True)
    for (label, verdict), count in sorted(tally.items()):
        print(f"{count:7}  {label}: {verdict}")
    took = time.monotonic() - start
    print(f"{tally.total()} of {options.count} run in {took:.0f} s; failed seeds: {sorted(failed)}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
