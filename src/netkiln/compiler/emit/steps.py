"""A Plan's steps as what model.c.jinja lists: kernel functions, chains, and a table of steps for each entry."""

from collections.abc import Iterator
from typing import Any

from netkiln.compiler.c import c_float
from netkiln.compiler.plan import Call, Chain, Constants, Link, Plan
from netkiln.compiler.tensor import Buffer, Tensor

# Handing a step to other threads and waiting for them costs about a fifth of this.
_PARALLEL_CYCLES = 10_000


class StepTables:
    """Calls with the same kernel and constants share a function."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._functions: dict[tuple[str, str], dict[str, str]] = {}
        self.chains: dict[str, dict[str, Any]] = {}
        self.steps = [self._step(index, integer=False) for index in range(len(plan.steps))]
        self.integer_steps = [
            self._step(index, integer=True) for index in range(len(plan.steps)) if plan.integer_outputs
        ]

    @property
    def functions(self) -> list[dict[str, str]]:
        return list(self._functions.values())

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel for kernel, _ in self._functions} | ({"chain"} if self.chains else set()))

    def names_of(self, field: str) -> list[str]:
        """The C names in the calls' fields whose own names hold this word, at any depth."""

        def search(value: Any, wanted: bool) -> Iterator[str]:
            if isinstance(value, dict):
                yield from (name for key, item in value.items() for name in search(item, field in key))
            elif isinstance(value, list):
                yield from (name for item in value for name in search(item, wanted))
            elif wanted:
                yield value

        calls = (call for step in self._plan.steps for call in step.call.parts())
        return sorted({name for call in calls for name in search(call.constants, False)})

    def _step(self, index: int, *, integer: bool) -> dict[str, Any]:
        step = self._plan.steps[index]
        call, parallel = step.call, int(step.call.cycles >= _PARALLEL_CYCLES)
        if call.chain:
            name = f"nk_chain_{index}{'_integer' * (integer and any(link.call.twin for link in call.chain.links))}"
            self.chains[name] = self._chain(call.chain, integer)
            fields = f"{parallel}, .run_chain = nk_run_chain, .chain = &{name}"
        else:
            call = call.twin if integer and call.twin else call
            fields = (
                f"{parallel}, .kernel = {self._function(call, step.layers)},\n     .operand = {self._places(call, {})}"
            )
        return {"title": _title(step.layers), "fields": f".parallel = {fields}"}

    def _function(self, call: Call, layers: tuple[str, ...]) -> str:
        constants = initializer_lines(call.constants)
        function = {"name": f"nk_kernel_{len(self._functions)}", "kernel": call.kernel, "constants": constants}
        return self._functions.setdefault((call.kernel, constants), {**function, "title": _title(layers)})["name"]

    def _chain(self, chain: Chain, integer: bool) -> dict[str, Any]:
        numbers = {buffer: number for number, buffer in enumerate(chain.lines, 1)}
        links, writers, readers = [], dict.fromkeys(numbers, 0), dict.fromkeys(numbers, 0)
        for index, link in enumerate(chain.links):
            call = link.call.twin if integer and link.call.twin else link.call
            for position, tensor in enumerate(call.operands):
                if tensor and tensor.buffer in numbers:
                    (readers if position else writers)[tensor.buffer] |= 1 << index
            assert link.rows[0] is not None
            head = f"{self._function(call, link.layers)}, {link.rows[0].height}, {link.chunk}, {link.unit}"
            links.append(f"{head}, {self._places(call, numbers)},\n     {_uses(link, call, numbers)}")
        lines = [
            f"{line.offset}, {line.row_bytes}, {line.capacity}, {writers[buffer]:#x}u, {readers[buffer]:#x}u"
            for buffer, line in chain.lines.items()
        ]
        return {"links": links, "lines": lines, "line_bytes": chain.line_bytes}

    def _places(self, call: Call, lines: dict[Buffer, int]) -> str:
        def place(tensor: Tensor | None) -> str:
            if tensor is None:
                return "{NK_NOWHERE, 0, 0}"
            space = "LINE" if tensor.buffer in lines else tensor.buffer.space.upper()
            return f"{{NK_{space}, {tensor.buffer.port}, {self._plan.offset_of(tensor)}}}"

        count = max(position for position, tensor in enumerate(call.operands) if tensor) + 1
        return "{" + ", ".join(map(place, call.operands[:count])) + "}"


def _uses(link: Link, call: Call, lines: dict[Buffer, int]) -> str:
    uses = [
        f"[{position}] = {{{lines[tensor.buffer]}, {rows.stride}, {rows.pad}, {rows.reach}}}"
        for position, (tensor, rows) in enumerate(zip(call.operands, link.rows, strict=False))
        if tensor and rows and tensor.buffer in lines
    ]
    return "{" + ", ".join(uses) + "}"


def _title(layers: tuple[str, ...]) -> str:
    # C promises string literals of only 4,095 characters.
    return " + ".join(layers)[:500]


_LINE_WIDTH = 116


def initializer_lines(constants: Constants) -> str:
    """The fields of a struct, filled into indented lines."""
    lines: list[str] = []
    for field in _fields(constants):
        if lines and len(lines[-1]) + len(field) + 2 <= _LINE_WIDTH:
            lines[-1] += f", {field}"
        else:
            lines.append(field)
    return ",\n".join(f"    {line}" for line in lines)


def _fields(constants: Constants) -> list[str]:
    """C fills in zeros, so they are left out."""
    literals = {name: _literal(value) for name, value in constants.items()}
    return [f".{name} = {text}" for name, text in literals.items() if text not in ("0", "0.0f", "NK_IDENTITY", "{}")]


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_fields(value)) + "}"
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, float):
        return c_float(value)
    return value if isinstance(value, str) else str(int(value))
