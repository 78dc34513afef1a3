import networkx as nx

from onnx2cudnn import Session
from onnx2cudnn._plan.program import Program
from onnx2cudnn._plan.schedule import End
from tests import inspection
from tests.support import parse

DIAMOND = parse(
    "float[4,8] x",
    "[top] a = Softmax(x) [left] b = Softmax<axis=0>(a) [right] c = LpNormalization(a) [join] y = Gemm<transB=1>(b, c)",
)


def diamond():
    with Session(DIAMOND, device="cpu") as session:
        session.report()
        (program,) = inspection.programs(session)
    steps = {step.partition.nodes[-1].origins[-1]: step for step in program.steps}
    return program, steps


def test_the_dag_joins_each_writer_to_its_readers():
    program, steps = diamond()
    dag = program.schedule.dag
    assert nx.has_path(dag, steps["top"], steps["left"])
    assert not nx.has_path(dag, steps["left"], steps["right"])
    assert list(dag.successors(End.INPUTS)) == [steps["top"]]
    assert list(dag.predecessors(End.OUTPUTS)) == [steps["join"]]


def test_order_and_lifetimes_follow_the_dag_whatever_order_the_steps_come_in():
    program, steps = diamond()
    again = Program.of(program.inputs, program.steps[::-1], program.outputs)
    position = again.schedule.position
    assert all(position[writer] <= position[reader] for writer, reader in again.schedule.dag.edges)
    assert position[steps["right"]] < position[steps["left"]]
    (shared,) = steps["top"].partition.outputs
    assert again.memory.lifetimes[shared].last == position[steps["left"]]
