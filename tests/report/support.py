"""Models and reports for the report's tests, and measures of its page."""

from onnx2cudnn import Report, Session
from onnx2cudnn._api.preparing import inspect, plain_ranges
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._runtime.profile import Profile
from tests import inspection
from tests.support import parse


def report_on(model, device="cpu", shapes=None, profile=False, **options):
    with Session(model, device=device, **{"tune": "off"} | options) as session:
        return session.report(shapes, profile=profile)


def timed_report(model, microseconds, floor=1, **options):
    """As if a GPU had given these times to the model's steps."""
    with Session(model, device="cpu", **options) as session:
        ranges = plain_ranges(inspection.engine_of(session), {}, {})
        subject, run_path = (
            Subject.of(inspection.engine_of(session), None, ranges, None),
            inspect(inspection.context_of(session), ranges),
        )
        measured = {
            step: {"seconds": us * 1e-6, "flops": 8e9, "bytes": 2e6, "floor_seconds": floor * 1e-6}
            for step, us in zip(inspection.steps(session), microseconds, strict=True)
        }
    return Report(subject, run_path, Profile(measured, 0.0))


def blocks(count):
    """Four nodes and four partitions a block, with a branch and an edge that skips it."""
    layers = (
        f"""a{i} = MatMul(h{i}, w) b{i} = Softmax(h{i}) c{i} = Concat<axis=1>(a{i}, b{i}, h{i})
        h{i + 1} = MatMul(c{i}, v)"""
        for i in range(count)
    )
    return parse(
        "float[4,8] h0", " ".join(layers), f"h{count}", weights="float[8,8] w, float[24,8] v"
    )


def attention(scores="s", weights="p", width=16, outputs="y", axis=-1):
    """`scores` follows the product `s`, and `weights` the softmax `p`."""
    body = f"""t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)
        a = {"Identity(s)" if scores == "s" else scores} p = Softmax<axis={axis}>(a)
        w = {"Identity(p)" if weights == "p" else weights} y = MatMul(w, v)"""
    heads = ", ".join(f"float[2,3,5,{width}] {name}" for name in "qkv")
    return parse(f"{heads}, float[3,5,5] m, bool[5,5] seen", body, outputs, small=-1.0)


def rectangles(page, selector):
    return page.eval_on_selector_all(
        selector, "all => all.map((e) => e.getBoundingClientRect().toJSON())"
    )


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 0.01 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 0.01
