from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._serving.admission import Terms
from onnx2cudnn._serving.buffers import HostBuffers
from onnx2cudnn._serving.queue import BatchQueue


def put(queue, kind, length=1):
    x = np.zeros((1, length))
    terms = Terms({"x": TensorType(x.dtype, x.shape)}, 1, x.nbytes, 2, kind, None, "any", length)
    assert queue.put({"x": x}, terms, Future(), block=False)


def test_a_batch_fills_while_its_like_runs_and_holds_back_no_other():
    queue = BatchQueue(HostBuffers(None), max_wait_seconds=0, max_queued=64)
    put(queue, "a")
    running = queue.take()
    put(queue, "a")
    put(queue, "b")
    assert queue.take().kind == "b"
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(queue.take)
        put(queue, "a")
        queue.release(running)
        assert taken.result(60).rows == 2


def test_a_rare_length_does_not_wait_for_the_batches_that_came_after_it():
    queue = BatchQueue(HostBuffers(None), max_wait_seconds=0, max_queued=64)
    put(queue, "a")
    first = queue.take()
    for length in (9000, 1, 1):
        put(queue, "a", length)
    assert queue.take().rows == 2
    queue.release(first)
    put(queue, "b")
    assert queue.take().requests[0].terms.length == 9000
