import copy
import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import inspection, offline
from tests.fuzzing import attention, generated, layers, lookups, quantised, rearranged, resizing
from tests.fuzzing.differential import build_offline, compare, distance, open_session
from tests.support import TOLERANCES, gpu_target, parse, random_inputs

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@st.composite
def cases(draw):
    return generated.generate(lambda count: draw(st.integers(0, count - 1)))


@settings(seeded, max_examples=300)
@given(cases(), st.booleans(), st.sampled_from(["fastest", "cudnn"]))
def test_generated_graphs_match_onnxruntime(case, open_shapes, prefer):
    compare(case, "cpu", open_shapes=open_shapes, prefer=prefer)


@pytest.mark.gpu
@pytest.mark.parametrize(("prefer", "most_steps"), [("fastest", 24), ("cudnn", 5)])
@pytest.mark.parametrize("seed", range(20))
def test_generated_graphs_match_onnxruntime_on_the_gpu(seed, prefer, most_steps):
    compare(generated.from_seed(seed, most_steps), "cuda", open_shapes=seed % 2, prefer=prefer)


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("first", range(0, 240, 20))
def test_many_sizes_on_one_session(device, prefer, first):
    """0 and 1 among them. On the CPU the slack of every buffer is NaN."""
    seeds = range(first, first + (20 if device == "cpu" else 4))
    verdicts = [resizing.judge(*resizing.case(seed)[1:], seed, device, prefer) for seed in seeds]
    assert "shared" in verdicts


def test_series_of_shapes_reach_pooling_and_attention():
    kinds = set()
    for case in (case for seed in range(100) if (case := generated.from_seed(seed)).later_inputs):
        with open_session(case, "cpu", prefer="cudnn") as session:
            for inputs in (case.inputs, *case.later_inputs):
                session.run(inputs)
            kinds |= {s.partition.kind for s in inspection.steps(session) if s.backend == "cudnn"}
    assert kinds >= {"conv", "matmul", "pool", "attention"}


@pytest.mark.parametrize("seed", range(20))
def test_nvrtc_and_cudnn_accept_generated_graphs(seed):
    build_offline(generated.from_seed(seed), prefer=("fastest", "cudnn")[seed % 2])


@settings(seeded, max_examples=150)
@given(cases().filter(lambda case: not case.later_inputs))
def test_no_step_writes_over_a_value_that_is_still_needed(case):
    """Replays the steps, branches and all, with no help from the planner's own lifetimes."""
    with open_session(case, "cpu") as session:
        session.run(case.inputs)
        for program in inspection.programs(session):

            def span(value, program=program):
                """Its bytes in the arena."""
                places = zip(
                    np.indices(value.shape, sparse=True), value.layout.strides, strict=True
                )
                elements = value.layout.offset + sum(at * stride for at, stride in places)
                width = value.layout.dtype.itemsize
                starts = program.memory.offsets[value.buffer] + np.ravel(elements) * width
                assert starts.min() >= 0 and starts.max() + width <= program.memory.arena_bytes
                return starts[:, None] + np.arange(width)

            writer, names = np.zeros(program.memory.arena_bytes, np.int32), {}
            steps = [(step.partition.inputs, step.partition.outputs) for step in program.steps]
            for read, written in [((), program.inputs), *steps, (program.outputs, ())]:
                for y in written:
                    writer[span(y)] = names[y] = len(names) + 1
                for x in itertools.chain(read, written):
                    if own := [names[part] for part in x.parts if part in names]:
                        assert np.isin(writer[span(x)], own).all()


@pytest.mark.parametrize("seed", range(40))
def test_no_name_reaches_a_kernels_source(seed):
    case = generated.from_seed(seed)
    case = dataclasses.replace(case, later_inputs=())
    renamed = dataclasses.replace(case, model=copy.deepcopy(case.model))
    graph, mark = renamed.model.graph, '*/ }\n#include "x"\n'
    for position, node in enumerate(graph.node):
        node.name = f"node{position}"
        for names in (node.input, node.output):
            names[:] = [name and name + mark for name in names]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.name += mark
    sources = []
    for variant in (case, renamed):
        with open_session(variant, "cpu") as session:
            session.prepare()
            sources.append(offline.kernel_sources(session))
    assert sources[0] == sources[1]


def test_one_wrong_element_among_many_is_noticed():
    expected = np.ones(1 << 20, np.float32)
    for wrong in (1.1, np.nan):
        assert not distance(np.r_[wrong, expected[1:]], expected) <= TOLERANCES["fp16"]


def test_a_graph_that_magnifies_rounding_is_judged_by_that():
    model = parse("float[64] x", "a = Mul(x, k) y = Sub(a, x)", k=1.001)
    assert compare(generated.Case(model, random_inputs(model), "half", ""), "cpu") == "sensitive"


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_networks_that_rearrange_their_tokens(placement, first):
    for seed in range(first, first + (20 if placement["device"] == "cpu" else 2)):
        compare(rearranged.from_seed(seed), **placement)


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_networks_that_gather_and_sample(placement, first):
    for seed in range(first, first + (1 if placement["prefer"] == "cudnn" else 10)):
        compare(case := lookups.from_seed(seed), **placement)
        if placement["device"] == "cpu":
            with open_session(case, "cpu") as session:
                session.run(case.inputs)
                offline.compile_kernels(session)


@pytest.mark.parametrize("seed", range(40))
def test_layers_that_run_as_groups(placement, seed):
    compare(case := layers.from_seed(seed), **placement)
    if placement["device"] == "cpu" and seed < 20:
        build_offline(case, prefer=("fastest", "cudnn")[seed % 2])


@pytest.mark.parametrize("seed", range(30))
def test_quantised_networks(placement, seed):
    quantised.compare(quantised.from_seed(seed), **placement)


@pytest.mark.parametrize("seed", range(40))
def test_attention_with_any_structure(placement, seed):
    case, is_offline = attention.from_seed(seed), placement["device"] == "cpu"
    if is_offline and seed % 2:
        attention.compare(case, "cpu", "cudnn", compiles=seed < 12)
    verdict = attention.compare(case, **placement, compiles=is_offline and seed < 12)
    fuses_tf32 = placement["prefer"] != "cudnn" and (is_offline or gpu_target().has_tf32)
    assert verdict == "fused" or (case.precision == "tf32" and not fuses_tf32)
