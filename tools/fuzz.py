"""Runs many seeded cases on worker processes, and reports each wrong result, crash and hang.

    python -m tools.fuzz graphs --count 20000
    python -m tools.fuzz graphs --device cuda --count 1000 --processes 14 --prefer cudnn
    python -m tools.fuzz plans    # the same graphs before NVRTC and cuDNN, with no GPU
    python -m tools.fuzz views    # reshapes, transposes and rolls between layers
    python -m tools.fuzz lookups  # gathers and samples that are weighed, joined and reduced
    python -m tools.fuzz layers   # attention with computed operands, and unusual convolutions
    python -m tools.fuzz ops      # each op on constant, strided and retyped operands
    python -m tools.fuzz sizes    # graphs and ops at many sizes on one session
    python -m tools.fuzz attention # masks, windows, caps and sinks, at series of shapes
    python -m tools.fuzz packing  # encoders whose padding is left out
    python -m tools.fuzz quantised # networks from ONNX Runtime's quantisers
    python -m tools.fuzz batches  # what the independence analysis says of graphs, on the CPU
    python -m tools.fuzz lengths  # requests of different lengths in a Batcher, on the CPU
    python -m tools.fuzz models   # damaged models, on the CPU
    python -m tools.fuzz compiled # damaged compiled files, on the CPU

Workers are reused. One that faults the GPU is replaced, and its case takes the blame. A seed fixes
its case, so `--first SEED --count 1` repeats one.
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
from importlib import import_module

# How a generated graph is built, by its seed modulo 100. With open shapes it runs on the kernels
# that serve a new shape. Tuning takes seconds, and so gets a small share.
BUILDS = {
    "fixed shapes": (60, {}),
    "open shapes": (38, {"open_shapes": True}),
    "tuned": (2, {"tune": "quick"}),
}
# By the value of `prefer`. cuDNN takes a second to compile a plan, so a GPU gets shorter graphs.
MOST_STEPS_ON_A_GPU = {"fastest": 16, "cudnn": 5}

FAULTED = "FAULTED THE GPU"  # which spoils the whole process


def graph_trial(seed, options, offline=False, maker="generated"):
    """A trial is a label, a description, and a function that raises or gives a verdict."""
    from tests.fuzzing import differential

    build = [name for name, (share, _) in BUILDS.items() for _ in range(share)][seed * 37 % 100]
    case = import_module(f"tests.fuzzing.{maker}").from_seed(seed, options.steps)
    compare = partial(differential.compare, device=options.device)
    run = differential.build_offline if offline else compare
    label = "series of shapes" if case.later_inputs else build
    return label, repr(case), partial(run, case, prefer=options.prefer, **BUILDS[build][1])


def op_trial(seed, options):
    from tests.fuzzing import consensus, variants

    kind, *case = variants.variant(seed)
    judge = partial(consensus.judge_variant, *case, options.device, open_shapes=seed % 2)
    return kind, consensus.describe(*case), judge


def sizes_trial(seed, options):
    from tests.fuzzing import resizing

    description, model, inputs = resizing.case(seed)
    judge = partial(resizing.judge, model, inputs, seed, options.device, options.prefer)
    return "graph" if seed % 2 else "op", description, judge


def quantised_trial(seed, options):
    from tests.fuzzing import quantised

    case = quantised.from_seed(seed)
    return case.form, repr(case), partial(quantised.compare, case, options.device, options.prefer)


def attention_trial(seed, options):
    from tests.fuzzing import attention

    case = attention.from_seed(seed)
    return (
        case.spelling,
        repr(case),
        partial(attention.compare, case, options.device, options.prefer),
    )


def packing_trial(seed, options):
    from tests.fuzzing import packed, padded

    if options.device == "cpu" and seed % 3 == 0:
        return "graph", repr(padded.from_seed(seed)), partial(packed.judge_graph, seed)
    case, head = packed.from_seed(seed)
    return head, repr(case), partial(packed.compare, seed, options.device, options.prefer)


def batches_trial(seed, options):
    from tests.fuzzing import batched

    case = batched.from_seed(seed)
    return "rows", repr(case), partial(batched.judge, case)


def lengths_trial(seed, options):
    from tests.fuzzing import padded

    return "lengths", repr(padded.from_seed(seed)), partial(padded.judge, seed)


def file_trial(seed, options, compiled=False):
    from tests.fuzzing import consensus, mutation

    kind, *case = (mutation.compiled_mutant if compiled else mutation.mutant)(seed)
    # A damaged size may ask for any amount of memory, and must then get an error.
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    return kind, consensus.describe(*case[:2]), partial(consensus.judge_file, *case)


TRIALS = {
    "graphs": graph_trial,
    "plans": partial(graph_trial, offline=True),
    "views": partial(graph_trial, maker="rearranged"),
    "lookups": partial(graph_trial, maker="lookups"),
    "layers": partial(graph_trial, maker="layers"),
    "ops": op_trial,
    "sizes": sizes_trial,
    "attention": attention_trial,
    "packing": packing_trial,
    "quantised": quantised_trial,
    "batches": batches_trial,
    "lengths": lengths_trial,
    "models": file_trial,
    "compiled": partial(file_trial, compiled=True),
}


def gpu_check(device):
    """Gives a function that raises once anything in this process has faulted the GPU."""
    from onnx2cudnn import Session
    from tests.support import parse, random_inputs

    model = parse("float[1] x", "y = Neg(x)")
    return partial(Session(model, device=device, tune="off").run, random_inputs(model))


def work(connection, options):
    from tests.support import is_for_want_of_bfloat16

    faulthandler.enable()
    check = gpu_check(options.device) if options.device != "cpu" else lambda: None
    check()
    connection.send(None)
    for seed in iter(connection.recv, None):
        faulthandler.dump_traceback_later(options.patience, exit=True)
        label, complaint = "not made", ""
        try:
            label, description, run = TRIALS[options.kind](seed, options)
            connection.send(f"{label}\n{description}")
            verdict = run()
        except Exception as error:
            verdict, complaint = "FAILED", traceback.format_exc()
            if is_for_want_of_bfloat16(error):
                verdict, complaint = "not for this GPU", ""
        try:
            check()
        except Exception:
            verdict, complaint = FAULTED, complaint or traceback.format_exc()
        connection.send((label, verdict, complaint))
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, options), daemon=True)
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
                    spoilt |= message[1] == FAULTED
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
    parser.add_argument("--prefer", choices=MOST_STEPS_ON_A_GPU, default="fastest")
    parser.add_argument("--steps", type=int, help="the most steps in a graph; fewer on a GPU")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--patience", type=float, default=120, help="seconds that make a hang")
    options = parser.parse_args()
    if options.device != "cpu" and options.kind in (
        "plans",
        "batches",
        "lengths",
        "models",
        "compiled",
    ):
        parser.error(f"{options.kind} runs only on the CPU")
    if options.steps is None:
        options.steps = 24 if options.device == "cpu" else MOST_STEPS_ON_A_GPU[options.prefer]
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    start, tally, failed = time.monotonic(), collections.Counter(), []
    for seed, description, label, verdict, complaint in outcomes(options):
        tally[label, verdict] += 1
        if complaint:
            failed.append(seed)
            again = f"{options.kind} --device {options.device} --first {seed} --count 1"
            again += f" --prefer {options.prefer} --steps {options.steps}"
            print(f"\n{verdict}: python -m tools.fuzz {again}")
            print(description, complaint, sep="\n", flush=True)
        if tally.total() % 250 == 0:
            print(f"{tally.total()} run, {len(failed)} failed", file=sys.stderr, flush=True)
    for (label, verdict), count in sorted(tally.items()):
        print(f"{count:7}  {label}: {verdict}")
    took = time.monotonic() - start
    print(f"{tally.total()} of {options.count} run in {took:.0f} s; failed seeds: {sorted(failed)}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
