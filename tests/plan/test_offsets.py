import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._plan.offsets import Lifetime, plan_offsets

lifetimes = st.builds(
    lambda n, a, b: Lifetime(n, min(a, b), max(a, b)),
    st.integers(1, 5000),
    st.integers(0, 12),
    st.integers(0, 12),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(lifetimes, max_size=30), st.sampled_from([1, 100]))
def test_buffers_alive_together_never_overlap(buffers, stretch):
    buffers = [Lifetime(nbytes, first * stretch, last * stretch) for nbytes, first, last in buffers]
    offsets, total = plan_offsets(buffers)
    placed = list(zip(buffers, offsets, strict=True))
    assert all(start % 256 == 0 and start + buffer.nbytes <= total for buffer, start in placed)
    for (a, at), (b, bt) in itertools.combinations(placed, 2):
        assert a.last < b.first or b.last < a.first or at + a.nbytes <= bt or bt + b.nbytes <= at


def test_a_chain_needs_two_buffers():
    assert plan_offsets([Lifetime(1024, i, i + 1) for i in range(50)])[1] == 2048


@settings(derandomize=True, deadline=None)
@given(
    st.permutations([1, 2, 3, 4]),
    st.permutations(range(4)),
    st.sampled_from([(24,), (2, 12), (6, 1, 4), (4, 3, 2), (2, 2, 2, 3)]),
)
def test_a_reshape_is_a_view_exactly_when_it_is_in_numpy(sizes, order, new):
    array = np.zeros(sizes, np.uint8).transpose(order)
    strides = tuple(
        stride * (size > 1) for stride, size in zip(array.strides, array.shape, strict=True)
    )
    layout, reshaped = Layout(array.dtype, strides).reshaped(array.shape, new), array.reshape(new)
    assert (layout is not None) == np.shares_memory(array, reshaped)
    if layout:
        assert layout.strides == tuple(
            s * (n > 1) for s, n in zip(reshaped.strides, new, strict=True)
        )
