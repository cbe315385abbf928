"""From N2D2's solvers, one for each tensor of weights, to one optimizer, one schedule and rules for the exceptions."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from netkiln.data.ini import Section
from netkiln.errors import UnsupportedError
from netkiln.formats.n2d2.weights import StoredWeights
from netkiln.model.graph import name_of
from netkiln.model.recipe import LayerRule, Optimizer, Recipe, Role, Schedule, literal

_LINEAR: dict[str, tuple[Role, str]] = {"weights": ("kernel", "WeightsSolver"), "biases": ("bias", "BiasSolver")}
_NORM: dict[str, tuple[Role, str]] = {"scales": ("scale", "ScaleSolver"), "biases": ("shift", "BiasSolver")}
_POLICIES = ("None", "StepDecay", "ExponentialDecay", "InvTDecay", "InvDecay", "PolyDecay", "CosineDecay")
_KEYS = """Solver LearningRate Momentum Decay IterationSize Clamping LearningRatePolicy LearningRateStepSize Power
    LearningRateDecay MaxIterations WarmUpDuration Beta1 Beta2 Epsilon"""
_KINDS = {"SGDSolver": "sgd", "SGD": "sgd", "AdamSolver": "adam", "Adam": "adam"}


@dataclass(frozen=True)
class _Solver:
    layer: str
    role: Role
    # With the prefixes taken off its keys.
    settings: Section

    @property
    def kind(self) -> str:
        return _KINDS[self.settings.choice("Solver", _KINDS, "SGD")]

    @property
    def rate(self) -> float:
        return self.settings.number("LearningRate", 0.001 if self.kind == "adam" else 0.01, least=0)

    @property
    def decay(self) -> float:
        return self.settings.number("Decay", 0, least=0)

    @property
    def momentum(self) -> float:
        key, usual = ("Beta1", 0.9) if self.kind == "adam" else ("Momentum", 0)
        return self.settings.number(key, usual, least=0, most=0.99999)


def recipe_of_solvers(
    cells: Sequence[StoredWeights], settings: Mapping[str, Section], batch: int, notices: list[str]
) -> Recipe:
    solvers = [
        _Solver(name_of(cell.node), role, _solver_settings(settings[name_of(cell.node)], prefix))
        for cell in cells
        for stored, (role, prefix) in (_NORM if cell.mark.type == "BatchNorm" else _LINEAR).items()
        if stored in cell.values
    ]
    for solver in solvers:
        for key in solver.settings.other_keys(_KEYS.split()):
            notice = f"{solver.settings.entries[key].place}: the solver's {key} is passed over"
            notices += [] if notice in notices else [notice]
    learning = [solver for solver in solvers if solver.rate]
    if not learning:
        raise UnsupportedError("the network has no cell that learns: each lacks weights, or has LearningRate=0")
    leaders = [solver for solver in learning if solver.role == "kernel"] or learning
    usual = Counter((solver.rate, solver.decay, solver.momentum) for solver in leaders).most_common(1)[0][0]
    lead = next(solver for solver in leaders if (solver.rate, solver.decay, solver.momentum) == usual)
    optimizer = Optimizer.model_validate({"kind": lead.kind, "rate_in_momentum": True, "decay_on": "all"}).replace(
        rate=lead.rate,
        decay=lead.decay or max(solver.decay for solver in solvers),
        momentum=lead.momentum,
        momentum2=lead.settings.number("Beta2", 0.999, least=0, most=0.9999999),
        epsilon=lead.settings.number("Epsilon", 1e-8, least=1e-30),
    )
    passes = lead.settings.integer("IterationSize", 1, least=1)
    schedule, steps = _schedule(lead.settings, batch * passes, notices)
    for solver in learning:
        if solver.kind != lead.kind or _schedule(solver.settings, batch * passes, [])[0] != schedule:
            problem = f"has a {solver.role} solver of another type or LearningRatePolicy than [{lead.layer}]"
            notices.append(solver.settings.describe(f"{problem}; netkiln uses that cell's for all"))
            break
    return Recipe(
        steps=steps,
        batch=batch * passes,
        passes=passes,
        precision="fp32",
        optimizer=optimizer,
        schedule=schedule,
        layers=tuple(filter(None, (_rule(solver, optimizer) for solver in solvers))),
    )


def _solver_settings(cell: Section, prefix: str) -> Section:
    """`Solvers.Key`, unless the tensor's own solver has that key. The solver's type goes under "Solver"."""
    entries = {key: entry for key, entry in cell.entries.items() if key.startswith("$")}
    for wanted in ("Solvers", prefix):
        for key, entry in cell.entries.items():
            if key.partition(".")[0] == wanted:
                entries[key.partition(".")[2] or "Solver"] = entry
    return dataclasses.replace(cell, entries=entries)


def _rule(solver: _Solver, optimizer: Optimizer) -> LayerRule | None:
    rule = LayerRule(
        match=literal(solver.layer),
        role=solver.role,
        rate=None if solver.rate == optimizer.rate else solver.rate / optimizer.rate,
        decay=None if solver.decay == optimizer.decay else solver.decay / optimizer.decay,
        momentum=None if solver.momentum == optimizer.momentum else solver.momentum,
        limits=_limits(solver.settings),
    )
    return None if rule == LayerRule(match=rule.match, role=rule.role) else rule


def _limits(settings: Section) -> tuple[float | None, float | None] | None:
    # Older files have 1 for -1:1.
    text = {"0": "", "1": "-1:1"}.get(text := settings.text("Clamping", ""), text)
    try:
        low, high = (float(end) if end.strip() else None for end in (text or ":").split(":"))
    except ValueError:
        raise settings.error(f"has Clamping={text}, which is not LOWEST:HIGHEST", key="Clamping") from None
    return None if low is high is None else (low, high)


def _schedule(settings: Section, batch: int, notices: list[str]) -> tuple[Schedule, int | None]:
    """The schedule, and the run's length in steps where it sets one."""
    policy, gamma = settings.choice("LearningRatePolicy", _POLICIES, "None"), settings.number("LearningRateDecay", 0.1)
    if policy == "None":
        return Schedule(), None
    power, period = settings.number("Power", 0), settings.integer("LearningRateStepSize", 1, least=1, most=2**62)
    if policy == "InvDecay":
        return Schedule(policy="inverse", gamma=gamma, power=power), None
    if policy == "InvTDecay":
        return Schedule(policy="inverse", unit="image", period=period, gamma=gamma), None
    if policy in ("StepDecay", "ExponentialDecay"):
        gamma = gamma if policy == "StepDecay" else math.exp(-gamma)
        return Schedule(policy="step", unit="image", period=period, gamma=gamma), None
    length = settings.integer("MaxIterations", 0, most=2**62)
    if not length:
        problem = f"has a {policy} whose MaxIterations is 0, which N2D2 rejects; here it lasts as long as the run"
        notices.append(settings.describe(problem, key="MaxIterations"))
    if policy == "PolyDecay":
        return Schedule(policy="poly", power=power), length or None
    # Its two lengths count periods of LearningRateStepSize images, or steps where there is none.
    steps = period / batch if "LearningRateStepSize" in settings else 1
    warmup = settings.integer("WarmUpDuration", 0) * steps
    return Schedule(policy="cosine", warmup=warmup), round(length * steps) or None
