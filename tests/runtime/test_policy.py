import pytest

from onnx2cudnn._backends.effort import EFFORTS, GENERIC
from onnx2cudnn._runtime.programs.policy import HOT_RUNS, RECENT_RUNS, Demand, is_hot, policy_for


def test_only_a_passing_shape_is_left_generic():
    policy = policy_for("quick", fixed_shapes=False)
    generic = [demand for demand in Demand if policy.effort_for(demand) is GENERIC]
    assert generic == [Demand.PASSING]


@pytest.mark.parametrize(("fixed", "effort"), [(True, EFFORTS["off"]), (False, GENERIC)])
def test_with_tuning_off_the_order_of_shapes_changes_nothing(fixed, effort):
    policy = policy_for("off", fixed)
    assert {policy.effort_for(demand) for demand in Demand} == {effort}


def test_a_shape_is_hot_when_its_runs_are_many_and_close():
    assert is_hot(range(HOT_RUNS))
    assert not is_hot(range(HOT_RUNS - 1))
    assert not is_hot([0, *range(RECENT_RUNS, RECENT_RUNS + HOT_RUNS - 1)])
