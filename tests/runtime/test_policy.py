import pytest

from onnx2cudnn._backends.effort import EFFORTS, GENERIC
from onnx2cudnn._runtime.programs.policy import HOT_RUNS, RECENT_RUNS, Purpose, decide, is_hot


@pytest.mark.parametrize("tune", ["quick", "full"])
@pytest.mark.parametrize(
    ("purpose", "is_first", "is_tuned", "in_bucket"),
    [
        (Purpose.RUN, True, True, False),
        (Purpose.RUN, False, False, True),
        (Purpose.INSPECT, True, True, False),
        (Purpose.INSPECT, False, False, True),
        (Purpose.PREPARE, False, True, False),
        (Purpose.PREPARE_RANGE, False, True, True),
        (Purpose.PREPARE_RANGE, True, True, True),
    ],
)
def test_only_first_and_prepared_shapes_are_tuned(tune, purpose, is_first, is_tuned, in_bucket):
    effort = EFFORTS[tune] if is_tuned else GENERIC
    assert decide(tune, False, purpose, is_first) == (effort, in_bucket)


@pytest.mark.parametrize(("fixed", "effort"), [(True, EFFORTS["off"]), (False, GENERIC)])
def test_with_tuning_off_the_order_of_shapes_changes_nothing(fixed, effort):
    for purpose in Purpose:
        first, later = (decide("off", fixed, purpose, is_first) for is_first in (True, False))
        assert first == later and first.effort is effort


def test_a_shape_is_hot_when_its_runs_are_many_and_close():
    assert is_hot(range(HOT_RUNS))
    assert not is_hot(range(HOT_RUNS - 1))
    assert not is_hot([0, *range(RECENT_RUNS, RECENT_RUNS + HOT_RUNS - 1)])
