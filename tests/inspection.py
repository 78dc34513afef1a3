"""What a session has built. Tests look inside one only through here."""

from onnx2cudnn import Session
from onnx2cudnn._api.internals import context_of, ir_after
from onnx2cudnn._generation.paging import NEWEST
from onnx2cudnn._plan.linking import link
from onnx2cudnn._plan.program import Program
from onnx2cudnn._program.domain import form_and_dims
from onnx2cudnn._program.linked import Extent
from onnx2cudnn._runtime.binding import Binding
from onnx2cudnn._runtime.executor import entry_of


def engine_of(session):
    return context_of(session).engine


def has_compiler(session):
    return bool(context_of(session).started)


def options_of(session):
    """Of a `Session`, or of the drop-in's `InferenceSession`."""
    return engine_of(session if isinstance(session, Session) else session._session).options


def held_bytes(session):
    """Of device memory, as `memory_limit` counts them."""
    return context_of(session).device.budget.held


def cache_bytes(session):
    """Of the KV caches of all its states and generators."""
    blocks = (each for store in context_of(session)._stores for each in store._blocks.items())
    return sum(x.nbytes for name, x in blocks if name != NEWEST.name)


def weight_bytes(session):
    """Of each weight on the device."""
    stored = context_of(session).weights._stored.values()
    return [memory.nbytes for forms in stored for memory in forms.values()]


def address_of(array):
    return array._address


def ir(model, stage, **options):
    """The lines of the IR after a stage, with no names of ONNX nodes."""
    with Session(model, device="cpu", **options) as session:
        return ir_after(session, stage, origins=False).splitlines()


def variants(session):
    return list(engine_of(session).variants)


def programs(session):
    """On a GPU, a generic program is kept only once it has been reported."""
    return [variant.program for variant in variants(session) if variant.program]


def built_programs(session):
    """With the buckets that no run has come to yet."""
    buckets = engine_of(session)._planner._buckets.values()
    return {*programs(session), *(built.program for each in buckets for built in each.values())}


def steps(session):
    return [step for program in programs(session) for step in program.steps]


def run_steps(session, other_steps, inputs, backwards=False):
    """Runs a model of one program with other steps in place of its own, and gives its outputs."""
    engine, (variant,) = engine_of(session), variants(session)
    device, program = engine.device, variant.program
    linked = link(
        Program.of(program.inputs, other_steps, program.outputs, program.bucket), device.target
    )
    linked.calls[:] = [call._replace(backwards=backwards) for call in linked.calls]
    extent = None
    if template := variant.template:  # at any sizes in its bucket
        _, dims = form_and_dims(entry_of(engine.model.main, inputs).live)
        extent = Extent.of(linked, template.fit(dims))
    with device:
        arena = device.reserve(linked.arena_bytes)
        bases = [arena.address + offset for offset in linked.offsets]
        binding = Binding(
            device, linked, bases + context_of(session).weights.addresses(linked.weights), 1, {}
        )
        fed = [inputs[source.name] for source in variant.segment.sources]
        return binding.run(fed, True, extent)
