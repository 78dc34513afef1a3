from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from onnx2cudnn._serving.buffers import HostBuffers
from onnx2cudnn._serving.queue import BatchQueue
from onnx2cudnn._serving.rows import form_of


def test_a_batch_fills_while_its_like_runs_and_holds_back_no_other():
    queue = BatchQueue(HostBuffers(None), max_wait_seconds=0, max_queued=64)

    def put(width):
        arrays = {"x": np.zeros((1, width))}
        assert queue.put(arrays, form_of(arrays), 8, Future(), block=False)

    put(2)
    running = queue.take()
    put(2)
    put(3)
    assert queue.take().arrays["x"].shape[1] == 3
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(queue.take)
        put(2)
        queue.release(running)
        assert taken.result(60).rows == 2
