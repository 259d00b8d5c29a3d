"""atom and red. Threads that access the same address are serialized in a seeded random order."""

import numpy as np

from tests.sim.errors import Fault
from tests.sim.ptx.access import SCOPE, Address, Modifiers, make_memory_instruction, set_results
from tests.sim.ptx.instruction import get_builder, make_unknown_instruction_fault, opcode, split_operand
from tests.sim.ptx.races import STRONG
from tests.sim.ptx.rounding import flush_subnormals
from tests.sim.ptx.types import DTYPES, get_mask_dtype, make_bit_mask

_MODIFIERS = rf"((?:\.(?:global|shared(?:::cta)?|{SCOPE}|relaxed|acquire|release|acq_rel|noftz))*)"
_OPERATIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _add_flushing(old, addend):
    return flush_subnormals(flush_subnormals(old) + flush_subnormals(addend))


def _apply_serially(data, rows, operand, combine, random):
    """Applies `combine` for every thread, and returns the old value that each one read."""
    shuffled = random.permutation(len(rows))
    order = shuffled[np.argsort(rows[shuffled], kind="stable")]
    rows, operand = rows[order], operand[order]
    is_first = np.concatenate(([True], rows[1:] != rows[:-1]))
    run_starts = np.maximum.accumulate(np.where(is_first, np.arange(len(rows)), 0))
    old_values = np.empty_like(operand)
    if combine is np.add and operand.dtype.kind in "iu":
        prefix_sums = np.cumsum(operand, dtype=operand.dtype) - operand
        old_values[order] = data[rows] + prefix_sums - prefix_sums[run_starts]
        np.add.at(data, rows, operand)
        return old_values
    ranks = np.arange(len(rows)) - run_starts
    for step_indices in np.split(np.argsort(ranks, kind="stable"), np.cumsum(np.bincount(ranks))[:-1]):
        old_values[order[step_indices]] = old = data[rows[step_indices]]
        data[rows[step_indices]] = combine(old, operand[step_indices])
    return old_values


def _compare_and_swap(data, rows, expected, new, random):
    old_values = np.empty_like(new)
    waiting = random.permutation(len(rows))
    while len(matching := waiting[data[rows[waiting]] == expected[waiting]]):
        # Threads whose swap would not change the value are applied first, together.
        unchanged = matching[new[matching] == expected[matching]]
        winners = unchanged if len(unchanged) else matching[np.unique(rows[matching], return_index=True)[1]]
        old_values[winners] = expected[winners]
        data[rows[winners]] = new[winners]
        waiting = waiting[~np.isin(waiting, winners)]
    old_values[waiting] = data[rows[waiting]]
    return old_values


@opcode("red", rf"{_MODIFIERS}\.add{_MODIFIERS}\.v([248])\.(b?f16|f32)")
def _decode_vector_red(_, prefix, suffix, count, type_name):
    """Each element is atomic separately; the address must be aligned to the vector's size."""
    itemsize = DTYPES[type_name].itemsize
    width = int(count) * itemsize
    if width > 16 or ".global" not in prefix + suffix:
        raise make_unknown_instruction_fault(f"red{prefix}.add{suffix}.v{count}.{type_name}")
    scalar = _decode_atomic("red", prefix, "add", suffix, type_name)

    def build(names, texts):
        address = Address(names, texts[0], "global")
        base = texts[0][1:-1].partition("+")[0]
        instructions = [
            scalar(names, [f"[{base}+{address.offset + lane * itemsize}]", text])
            for lane, text in zip(range(int(count)), split_operand(texts[1]), strict=True)
        ]

        def access(frame):
            address.locate(frame, width)
            for instruction in instructions:
                instruction.run(frame)

        return make_memory_instruction(access, [key for instruction in instructions for key in instruction.reads])

    return build


@opcode(
    "atom red", rf"{_MODIFIERS}\.(cas|{'|'.join(_OPERATIONS)}){_MODIFIERS}\.([bsu](?:16|32|64)|b?f16(?:x2)?|f32|f64)"
)
def _decode_atomic(mnemonic, prefix, operation, suffix, type_name):
    modifiers = Modifiers.parse(prefix + suffix)
    dtype = DTYPES[type_name]
    combine = _OPERATIONS.get(operation)
    if "f" in type_name and operation != "add":
        raise make_unknown_instruction_fault(f"{mnemonic}.{operation}.{type_name}")
    if "f16" in type_name:
        addition = get_builder(f"add.rn.{type_name}")
        combine, (dtype,) = addition.compute, addition.results

    def build(names, texts):
        modifiers.declare(names)
        results = [names.register(*split_operand(texts[0]))] if mnemonic == "atom" else []
        address = Address(names, texts[len(results)], modifiers.space)
        keys = [names.value(*split_operand(text), dtype) for text in texts[len(results) + 1 :]]
        names.program.record_store(address.space, dtype.itemsize)
        if results and address.space != "shared":
            names.program.may_spin = True

        def access(frame):
            batch, resolved = frame.batch, address.locate(frame, dtype.itemsize)
            if resolved.detector is None:
                raise Fault("an atomic operation needs global or shared memory")
            if modifiers.releases:
                batch.order.fence_states[modifiers.scope].release(frame)
            resolved.detector.write(frame, resolved, STRONG)
            rows = frame.each(resolved.rows)
            unwritten = _propagate_taint(frame, resolved.region, rows, keys, dtype, overwrites=operation == "exch")
            data = resolved.region.rows(dtype, 1)[0]
            operands = [frame.get_per_thread(key, dtype) for key in keys]
            previous = data[rows]
            if operation == "cas":
                old_values = _compare_and_swap(data, rows, *operands, batch.launch.random)
            else:
                flushes = type_name == "f32" and resolved.detector.space == "global"
                old_values = _apply_serially(
                    data, rows, *operands, _add_flushing if flushes else combine, batch.launch.random
                )
            if np.count_nonzero(data[rows] != previous):
                batch.idle_polls = 0
            batch.order.record_strong_write(frame)
            if results:
                batch.record_poll(frame, resolved.region)
                set_results(frame, results, old_values, unwritten)
            if modifiers.acquires:
                batch.order.fence_states[modifiers.scope].acquire(frame)

        return make_memory_instruction(access, [address.key, *keys], results)

    return build


def _propagate_taint(frame, region, rows, keys, dtype, overwrites):
    """Marks the locations that the operation leaves unwritten, and returns the taint of the old values."""
    tainted = [key for key in keys if key in frame.taint]
    if region.all_written and not tainted:
        return None
    region.enable_bit_tracking()
    written = region.rows(get_mask_dtype(dtype), 1)[1]
    is_old_tainted = written[rows] != -1
    if overwrites:
        written[rows] = -1
    else:
        written[rows[is_old_tainted]] = 0
    for key in tainted:
        written[rows[frame.each(frame.taint[key] != 0)]] = 0
    return make_bit_mask(is_old_tainted, dtype)
