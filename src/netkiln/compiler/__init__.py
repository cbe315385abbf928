"""From a Model to a folder of C: lower to calls, select kernels, group them, place memory, emit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from netkiln.compiler import schedule
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.lower import lower_graph
from netkiln.compiler.lower.attention_pattern import join_attention
from netkiln.compiler.lower.context import Context
from netkiln.compiler.lower.patterns import join_activations, join_rms_norms
from netkiln.compiler.lower.roundings import take_roundings
from netkiln.compiler.plan import Entry, EntryName, Plan, Port, Step
from netkiln.compiler.schedule.memory import place_activations, place_weights
from netkiln.compiler.select import select_kernels
from netkiln.compiler.select.attention import Attention
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import ALIGNMENT, aligned
from netkiln.errors import UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.passes import simplify
from netkiln.passes.constants import fold_constants
from netkiln.passes.economy import economize
from netkiln.passes.economy.gates import gate_weights
from netkiln.passes.editor import remove_dead
from netkiln.passes.integer import is_quantized, to_integer
from netkiln.passes.seed import SEEDED

Optimize = Literal["speed", "size"]


@dataclass(frozen=True)
class Goal:
    """What a plan is made for. Grouping never changes a result, but the choice of kernels changes floats' rounding."""

    optimize: Optimize = "speed"
    # The most that the arena may take with this many threads, in bytes.
    ram: int | None = None
    threads: int = 1
    # From tuning: the candidate to take, by a convolution's signature.
    choices: Mapping[str, str] = field(default_factory=dict)
    # In a family: the CPU that those are for. Only the variant that runs on it takes them.
    tuned_for: Target | None = None
    # In a family: whether the baseline alone must do without transformed weights.
    direct_baseline: bool = False
    # In place of the target's own.
    weight_growth: float | None = None
    # What the pixel entry adds to the arena, given the plan of each variant.
    workspace: Callable[[Sequence[Plan]], int] = lambda plans: 0

    def bytes_for(self, *plans: Plan) -> int:
        """What `ram` must cover. A family's variants share an arena."""
        return plans[0].arena_bytes(self.threads) + self.workspace(plans)

    def growth_for(self, target: Target) -> float:
        return target.weight_growth if self.weight_growth is None else self.weight_growth


_FASTEST = Goal()


def make_plan(model: Model, target: Target, goal: Goal = _FASTEST, *, fuse: bool = True) -> Plan:
    """Without `fuse`, every layer is left as it is and stores its own output, on the same kernels."""
    plan = _within_goal(model, target, goal, fuse=fuse)
    return replace(plan, seeded_weights=SEEDED in model.graph.metadata_props)


def _within_goal(model: Model, target: Target, goal: Goal, *, fuse: bool) -> Plan:
    context = lower_model(model, fuse=fuse)
    if goal.optimize == "speed":
        steps = choose_kernels(context, target, goal)
        if fuse and not target.is_bare_metal:
            steps = schedule.for_speed(steps, target)
        plan = place(context, target, steps)
        if goal.ram is None or goal.bytes_for(plan) <= goal.ram:
            return plan

    plans = []
    for steps in schedule.by_memory(choose_kernels(context, target, goal, lean=True), goal.threads):
        plans.append(place(context, target, steps))
        if goal.ram is not None and goal.bytes_for(plans[-1]) <= goal.ram:
            return plans[-1]
    smallest = min(plans, key=goal.bytes_for)
    if goal.ram is None:
        return smallest
    peak, added = schedule.peak_layers(smallest.steps), goal.workspace([smallest])
    raise UsageError(
        f"{model.name} does not fit an arena of {goal.ram:,} bytes",
        f"The peak is at {', '.join(peak[:6])}{f' and {len(peak) - 6} more' if len(peak) > 6 else ''}.",
        f"The smallest budget that works is {Keyword('ram', goal.bytes_for(smallest))}.",
        *[f"Of that, the pixel entry takes {added:,} bytes. {Keyword('task', 'raw')} builds without it."] * bool(added),
    )


def lower_model(model: Model, *, fuse: bool = True) -> Context:
    if model.card.decoding and model.card.decoding.layout == "decoded":
        raise UnsupportedError(
            f"{model.name} has box decoding and NMS inside its graph, whose shapes depend on the data",
            f"Use {Keyword('engine', 'reference')}, or the model without its decoding: the C decodes boxes itself.",
        )
    if is_quantized(model):
        # The integer form defines the result, so nothing may be folded across its roundings.
        graph = to_integer(model).graph
    elif fuse:
        graph = simplify(model).graph
    else:
        graph = model.copy().graph
        fold_constants(graph)
    if fuse:
        join_activations(graph)
        economize(graph)
        gate_weights(graph)
        join_attention(graph)
        join_rms_norms(graph)
    take_roundings(graph)
    remove_dead(graph)
    return lower_graph(graph, model.card.preprocessing, fuse=fuse)


def choose_kernels(context: Context, target: Target, goal: Goal, *, lean: bool = False) -> list[Step]:
    convolutions = [work.task for work in context.work if isinstance(work.task, Convolution)]
    selected, steps = select_kernels(convolutions, target, goal.choices, goal.growth_for(target), lean=lean), []
    for work in context.work:
        task = work.task.call(target) if isinstance(work.task, Attention) else work.task
        *before, last = selected[task] if isinstance(task, Convolution) else [task]
        last = replace(last, by_rows=None) if work.quantizes else last
        steps += [*(Step(call, tuple(work.layers)) for call in before), Step(last, tuple(work.layers), work.taps)]
    return steps


def place(context: Context, target: Target, steps: Sequence[Step]) -> Plan:
    activations, activation_bytes = place_activations(steps)
    weights, weight_bytes = place_weights(steps, target.weight_alignment)
    return Plan(
        target=target,
        inputs=tuple(context.inputs),
        outputs=tuple(context.outputs),
        steps=tuple(steps),
        offsets=activations | weights,
        activation_bytes=max(activation_bytes, ALIGNMENT),
        scratch_bytes=aligned(max((step.call.scratch_bytes for step in steps), default=0)),
        weight_bytes=max(weight_bytes, ALIGNMENT),
        entries=_entries(context, steps),
    )


def _entries(context: Context, steps: Sequence[Step]) -> dict[EntryName, Entry]:
    """There is an integer entry if only calls that have a form for it read the caller's floats.

    An output that float layers give, such as decoded boxes, stays as it is. Other entries need every input to have
    a form for them, and take the integer entry's outputs where those have none.
    """
    calls = [call for step in steps for call in step.call.unchained() if not call.stand_ins]
    touched = {tensor.buffer for call in calls for tensor in call.operands if tensor}
    changed = context.other_ports.keys()
    floats = {port.tensor.buffer for port in context.inputs if port.tensor.dtype.kind == "f"}
    if not changed or changed & touched or not floats <= changed:
        return {}

    def in_entry(name: EntryName, ports: Sequence[Port]) -> tuple[Port, ...]:
        forms = ((port, context.other_ports.get(port.tensor.buffer, {})) for port in ports)
        return tuple(others.get(name, others.get("integer", port)) for port, others in forms)

    inputs = [context.other_ports[buffer] for buffer in floats]
    names = (name for name in get_args(EntryName) if name == "integer" or (inputs and all(name in i for i in inputs)))
    return {name: Entry(in_entry(name, context.inputs), in_entry(name, context.outputs)) for name in names}
