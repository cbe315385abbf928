"""Joins steps into a chain that runs depth first, and sizes its line buffers by following kernels/chain.h."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from netkiln.compiler import structs
from netkiln.compiler.plan import Call, Chain, Line, Link, Rows, Step
from netkiln.compiler.tensor import Buffer, aligned

# As NK_MAX_LINKS, and what its shorts hold.
MAX_LINKS, _MAX_HEIGHT = 32, 2**15 - 1
# Deciding which link runs next, and entering it.
_CHUNK_CYCLES = 150


def _uses(call: Call, rows: Sequence[Rows | None]) -> Iterator[tuple[int, Buffer, Rows | None]]:
    for index, tensor in enumerate(call.operands):
        if tensor is not None:
            yield index, tensor.buffer, rows[index] if index < len(rows) else None


def can_join(steps: Sequence[Step], span: range, lives: dict[Buffer, range]) -> bool:
    """Whether all that these steps write, but for the last, is read row by row, by them alone."""
    calls = [steps[index].call for index in span]
    if not 1 < len(span) <= MAX_LINKS or not all(call.by_rows and call.batch == 1 for call in calls):
        return False
    *inner, last = (call.out.buffer for call in calls)
    if last in inner or not all(b in lives and lives[b].start in span and lives[b].stop - 1 in span for b in inner):
        return False
    shapes: dict[Buffer, tuple[int, int]] = {}
    unread: set[Buffer] = set()
    for call in calls:
        assert call.by_rows is not None
        for index, buffer, rows in reversed(list(_uses(call, call.by_rows.rows))):
            if index == 0 and (rows is None or rows.height > _MAX_HEIGHT):
                return False
            if buffer not in inner:
                continue
            if (
                rows is None
                or rows.height * rows.row_bytes != buffer.nbytes
                or max(rows.pad, rows.reach, rows.stride) > _MAX_HEIGHT
            ):
                return False
            if shapes.setdefault(buffer, (rows.height, rows.row_bytes)) != (rows.height, rows.row_bytes):
                return False
            (unread.discard if index else unread.add)(buffer)
    return not unread


class _Schedule:
    """The order in which chain.h runs the links, and the most rows that each line buffer holds on the way."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.outputs = [rows for link in links if (rows := link.rows[0])]
        self.written = [link.call.out.buffer for link in links[:-1]]
        self.writers = {line: [i for i, other in enumerate(self.written) if other is line] for line in self.written}
        self.readers: dict[Buffer, list[tuple[int, Rows]]] = {line: [] for line in self.written}
        # For each link: the links that write what it reads, and how it reads that.
        self.needs: list[list[tuple[int, Rows]]] = [[] for _ in links]
        for index, link in enumerate(links):
            for operand, buffer, rows in _uses(link.call, link.rows):
                if operand and rows and buffer in self.readers:
                    self.readers[buffer].append((index, rows))
                    self.needs[index] += [(writer, rows) for writer in self.writers[buffer] if writer < index]
        self.capacity = dict.fromkeys(self.written, 0)

    def begin(self, row: int) -> list[int]:
        """The first row of each link, for a strip that starts at this one."""
        rows = [*[_MAX_HEIGHT] * len(self.written), row]
        for index in reversed(range(len(self.written))):
            row = min(self._oldest(self.written[index], rows), self.outputs[index].height)
            rows[index] = row - row % self.links[index].unit
        return rows

    def follow(self, first: int, last: int) -> None:
        rows = self.begin(first)
        # Each of these links waits for the next. Only the last can have been served, so the search goes on from there.
        waiting: list[int] = []
        while rows[-1] < min(last, self.outputs[-1].height):
            index = waiting.pop() if waiting else len(self.links) - 1
            while (awaited := self._awaited(index, rows)) is not None:
                waiting.append(index)
                index = awaited
            end = self._end(index, rows)
            if index < len(self.written):
                line = self.written[index]
                oldest = min(self._oldest(line, rows), *(rows[writer] for writer in self.writers[line]))
                newest = max(end, *(rows[writer] for writer in self.writers[line]))
                self.capacity[line] = max(self.capacity[line], newest - oldest)
            rows[index] = end

    def _oldest(self, line: Buffer, rows: list[int]) -> int:
        return max(0, min(rows[reader] * use.stride - use.pad for reader, use in self.readers[line]))

    def _end(self, index: int, rows: list[int]) -> int:
        chunk = self.links[index].chunk
        return min((rows[index] // chunk + 1) * chunk, self.outputs[index].height)

    def _awaited(self, index: int, rows: list[int]) -> int | None:
        last = self._end(index, rows) - 1
        for writer, use in self.needs[index]:
            if rows[writer] < min(last * use.stride - use.pad + use.reach, self.outputs[writer].height):
                return writer
        return None


def join(steps: Sequence[Step], chunk_bytes: int, *, exact: bool) -> tuple[Step, float]:
    """The steps as one, and the cycles that each further thread spends again on the rows above its strip.

    Each link computes about `chunk_bytes` at a time. Without `exact`, the buffers' sizes are only an estimate.
    """
    links = [_link(step, chunk_bytes) for step in steps]
    schedule, sink = _Schedule(links), links[-1]
    height, middle = schedule.outputs[-1].height, schedule.outputs[-1].height // 2 // sink.chunk * sink.chunk
    if exact:
        # A strip may start at any chunk, and needs the most rows while it fills its buffers.
        schedule.follow(0, height)
        for first in range(sink.chunk, height, sink.chunk):
            schedule.follow(first, first + 3 * sink.chunk)
    else:
        schedule.follow(middle, middle + 2 * sink.chunk)

    lines, offset = {}, 0
    for buffer, writers in schedule.writers.items():
        # Room for a little more saves sliding.
        rows = schedule.outputs[writers[0]]
        spare = 2 * chunk_bytes // rows.row_bytes
        spare *= any(use.reach > use.stride for _, use in schedule.readers[buffer])
        lines[buffer] = Line(offset, rows.row_bytes, min(schedule.capacity[buffer] + spare, rows.height))
        offset += aligned(lines[buffer].capacity * rows.row_bytes)

    calls = [link.call for link in links]
    chain = Chain(tuple(links), lines, offset)
    parts = [part for call in calls for part in call.parts()]
    whole = [tensor for part in parts for tensor in part.operands if tensor and tensor.buffer not in lines]
    overhead = sum(rows.height / link.chunk * _CHUNK_CYCLES for link, rows in zip(links, schedule.outputs, strict=True))
    overhead += sum(_slid_bytes(line, schedule, buffer) for buffer, line in lines.items()) / 32
    call = Call(
        structs.Chain(),
        (sink.call.out, *whole),
        sum(call.cycles for call in calls) + overhead,
        offset + max(part.scratch_bytes for part in parts),
        ", ".join(call.kernel for call in calls),
        chain=chain,
    )
    again = sum(
        2 * max(0.0, middle / height - first / rows.height) * link.call.cycles
        for link, rows, first in zip(links, schedule.outputs, schedule.begin(middle), strict=True)
    )
    layers = tuple(dict.fromkeys(layer for step in steps for layer in step.layers))
    taps = {name: tensor for step in steps for name, tensor in step.taps.items() if tensor.buffer not in lines}
    return Step(call, layers, taps), again


def _link(step: Step, chunk_bytes: int) -> Link:
    by_rows = step.call.by_rows
    assert by_rows is not None and by_rows.rows[0] is not None
    widest = max(rows.row_bytes * rows.stride for rows in by_rows.rows if rows)
    # Powers of two keep the links' chunks in step. The last link's chunks are also what threads share out.
    chunk = 1 << max(0, min(chunk_bytes // max(widest, 1), by_rows.rows[0].height // 8).bit_length() - 1)
    chunk = max(1, chunk // by_rows.unit) * by_rows.unit
    return Link(replace(by_rows.call(chunk), by_rows=None), by_rows.rows, chunk, by_rows.unit, step.layers)


def _slid_bytes(line: Line, schedule: _Schedule, buffer: Buffer) -> float:
    kept = max(0, *(use.reach - use.stride for _, use in schedule.readers[buffer]))
    return buffer.nbytes * kept / max(1, line.capacity - kept)
