"""Splits decoded code into basic blocks, ordered so that running the lowest index first makes threads reconverge."""

from dataclasses import dataclass, field

from tests.sim.ptx.instruction import Instruction

EXIT = 1 << 30  # Both a label and a block index.
_RELEASE_INTERVAL = 48


@dataclass(slots=True)
class Jump:
    targets: list
    guard: str | None = None
    negated: bool = False
    selector: str | None = None  # brx.idx


@dataclass(slots=True, eq=False)
class Block:
    instructions: list = field(default_factory=list)
    # One block; or the blocks for a false and a true `guard`; or one block for each value of `selector`.
    successors: list = field(default_factory=list)
    guard: str | None = None
    selector: str | None = None
    ready: object = None  # `ready` of its first instruction, the only one at which threads can wait.
    exports: frozenset = frozenset()  # The registers that it writes and other blocks read.


def build_blocks(code, labels):
    blocks = _split_into_blocks(code, labels)
    order = _order_blocks(blocks)
    indices = {start: index for index, start in enumerate(order)} | {EXIT: EXIT}
    ordered = [blocks[start] for start in order]
    for block in ordered:
        block.successors = [indices[start] for start in block.successors]
    _find_live_outs(ordered)
    return ordered


def _split_into_blocks(code, labels):
    """Returns the blocks, keyed by the index in `code` at which they start."""

    def resolve_target(index):
        """Jump threading: follows unconditional jumps, so that a finished thread exits immediately."""
        for _ in range(8):
            operation = code[index] if index < len(code) else None
            if not isinstance(operation, Jump) or operation.guard or operation.selector:
                break
            index = labels.get(operation.targets[0], EXIT)
        return index if index < len(code) else EXIT

    starts = {0}
    for index, operation in enumerate(code):
        if isinstance(operation, Jump):
            starts.add(index + 1)
            starts.update(labels.get(target, EXIT) for target in operation.targets)
        elif operation.ready is not None:
            starts.add(index)
    starts = sorted(start for start in starts if start < len(code))
    blocks = {0: Block(successors=[EXIT])}
    for start, end in zip(starts, [*starts[1:], len(code)], strict=False):
        block = blocks[start] = Block(code[start:end], [resolve_target(end)])
        if isinstance(code[end - 1], Jump):
            jump = block.instructions.pop()
            targets = [resolve_target(labels.get(target, EXIT)) for target in jump.targets]
            if jump.guard:
                targets = [*targets, resolve_target(end)] if jump.negated else [resolve_target(end), *targets]
            block.successors, block.guard, block.selector = targets, jump.guard, jump.selector
        if block.instructions:
            block.ready = block.instructions[0].ready
    return blocks


def _search_depth_first(successors):
    """Returns the postorder from block 0, and the back edges."""
    postorder, back_edges = [], []
    visited, on_stack = {0, EXIT}, {0}
    stack = [(0, iter(successors[0]))]
    while stack:
        block, remaining = stack[-1]
        for successor in remaining:
            if successor in on_stack:
                back_edges.append((block, successor))
            elif successor not in visited:
                visited.add(successor)
                on_stack.add(successor)
                stack.append((successor, iter(successors[successor])))
                break
        else:
            stack.pop()
            on_stack.remove(block)
            postorder.append(block)
    return postorder, back_edges


def _order_blocks(blocks):
    """Returns a reverse postorder in which every block of a loop precedes the loop's exits."""
    successors = {start: block.successors for start, block in blocks.items()}
    postorder, back_edges = _search_depth_first(successors)
    if not back_edges:
        return postorder[::-1]
    predecessors = {start: [] for start in (*postorder, EXIT)}
    for start in postorder:
        for successor in successors[start]:
            predecessors[successor].append(start)
    bodies = {}
    for latch, header in back_edges:
        body, pending = bodies.setdefault(header, {header}), [latch]
        while pending:
            if (start := pending.pop()) not in body:
                body.add(start)
                pending += predecessors[start]
    for header, body in bodies.items():
        exits = {successor for start in body for successor in blocks[start].successors} - body
        successors[header] = [*sorted(exits), *successors[header]]
    return _search_depth_first(successors)[0][::-1]


def _find_live_outs(blocks):
    live_ins, written_by = set(), []
    for block in blocks:
        written = set()
        for instruction in block.instructions:
            if not written.issuperset(instruction.reads):
                live_ins.update(key for key in instruction.reads if key not in written)
            written.update(instruction.writes)
        live_ins.update(key for key in (block.guard, block.selector) if key not in written)
        written_by.append(written)
    for block, written in zip(blocks, written_by, strict=True):
        block.exports = frozenset(written & live_ins)
        _release_temporaries(block, written - live_ins - {block.guard, block.selector})


def _release_temporaries(block, temporaries):
    """Inserts instructions that free dead values within a long block, so that its arrays stay in the CPU cache."""
    instructions = block.instructions
    for start in reversed(range(0, len(instructions), _RELEASE_INTERVAL)):
        end = start + _RELEASE_INTERVAL
        used = {key for instruction in instructions[start:end] for key in instruction.reads + instruction.writes}
        dead = used & temporaries
        temporaries -= dead
        if len(dead) > 8:
            instructions.insert(end, Instruction(_make_register_release(tuple(dead))))


def _make_register_release(keys):
    def run(frame):
        registers, taint = frame.registers, frame.taint
        for key in keys:
            registers.pop(key, None)
        if taint:
            for key in keys:
                taint.pop(key, None)

    return run
