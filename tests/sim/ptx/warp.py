"""Barriers, and instructions in which the lanes of a warp exchange registers."""

import numpy as np

from tests.sim.errors import Fault
from tests.sim.ptx.frame import pack_lane_masks
from tests.sim.ptx.instruction import Instruction, make_unknown_instruction_fault, opcode, split_operand
from tests.sim.ptx.types import DTYPES, PRED, S32, U32, make_bit_mask

_LANE_BITS = np.uint32(1) << np.arange(32, dtype=U32)
_FULL_MASK = 0xFFFFFFFF


def _get_absent_lanes(frame):
    """Returns, for each thread, the lanes of its warp that have not exited and are not in `frame`."""
    return pack_lane_masks(frame.batch.alive)[frame.warps] & ~frame.lane_masks


def is_full_warp_ready(frame):
    return _get_absent_lanes(frame) == 0


def _make_ready_check(mask_key):
    return lambda frame: _get_absent_lanes(frame) & frame.get(mask_key, U32) == 0


def _get_member_mask(frame, mask_key):
    """Returns, for each thread, the mask of participating lanes."""
    frame.require_written(mask_key, "a member mask")
    masks = frame.get(mask_key, U32)
    frame.batch.order.record_warp_collective(frame)
    if len(masks) == 1 and masks.item() == _FULL_MASK:
        return masks if frame.has_full_warps else frame.lane_masks
    if np.count_nonzero(masks & _LANE_BITS[frame.lanes]) != frame.size:
        raise Fault("a thread executes a warp instruction whose member mask leaves it out")
    return masks & frame.lane_masks


def _gather_warp_values(frame, values):
    """For each thread, a row with the values of all 32 lanes of its warp."""
    batch_values = np.zeros(frame.batch.size, values.dtype)
    batch_values[frame.threads] = values
    return batch_values.reshape(-1, 32)[frame.warps]


def _ballot(frame, flags):
    batch_values = np.zeros(frame.batch.size, bool)
    batch_values[frame.threads] = flags
    return pack_lane_masks(batch_values)[frame.warps]


def _set_collective_result(frame, key, value, source, members):
    """Sets a result that depends on `source` in every member lane."""
    tainted = None
    if source in frame.taint:
        tainted = make_bit_mask(
            _ballot(frame, frame.taint[source] != 0) & members != 0, PRED if value.dtype == PRED else S32
        )
    frame.registers[key] = value
    frame.set_taint(key, tainted)


def _get_source_lanes(lanes, mode, step, limits):
    step, segment = step & 31, limits >> 8 & 31
    first = lanes & segment
    bound = first | (limits & 31 & ~segment)
    if mode == "up":
        return lanes - step, lanes - step >= bound
    source = lanes + step if mode == "down" else lanes ^ step if mode == "bfly" else first | (step & ~segment)
    return source, source <= bound


@opcode("shfl", r"\.sync\.(up|down|bfly|idx)\.b32")
def _decode_shfl(_, mode):
    def build(names, texts):
        results = tuple(map(names.register, split_operand(texts[0])))
        value, step, limits, mask = reads = tuple(names.value(text, S32) for text in texts[1:])

        def run(frame):
            members = _get_member_mask(frame, mask)
            frame.require_written(step, "the lane of a shuffle")
            source, in_range = _get_source_lanes(frame.lanes, mode, frame.get(step, S32), frame.get(limits, S32))
            source = np.where(in_range, source, frame.lanes)
            indices = frame.threads + (source - frame.lanes)
            if frame.size != frame.batch.size:
                indices = frame.positions[indices]
            taint = frame.each(frame.get_taint(value, S32))[indices] if value in frame.taint else None
            if len(members) > 1 or members.item() != _FULL_MASK:
                # A value read from a non-participating lane is undefined.
                absent = make_bit_mask(members & _LANE_BITS[source] == 0, S32)
                taint = absent if taint is None else taint | absent
            frame.registers[results[0]] = frame.each(frame.registers[value])[indices]
            frame.set_taint(results[0], taint)
            if len(results) > 1:
                frame.registers[results[1]] = in_range
                frame.set_taint(results[1], None)

        return Instruction(run, reads, results, ready=_make_ready_check(mask))

    return build


@opcode("vote", r"\.sync\.(all|any|uni|ballot)\.(?:pred|b32)")
def _decode_vote(_, mode):
    def build(names, texts):
        result, negated = names.register(texts[0]), texts[1][0] == "!"
        flag, mask = names.value(texts[1].lstrip("!"), PRED), names.value(texts[2], U32)

        def run(frame):
            members = _get_member_mask(frame, mask)
            votes = _ballot(frame, frame.get(flag, PRED) ^ negated) & members
            if mode == "ballot":
                taint = _ballot(frame, frame.get_taint(flag, PRED)) & members if flag in frame.taint else None
                frame.registers[result] = votes
                frame.set_taint(result, taint)
                return
            all_true, any_true = votes == members, votes != 0
            result_value = {"all": all_true, "any": any_true, "uni": all_true | ~any_true}[mode]
            _set_collective_result(frame, result, result_value, flag, members)

        return Instruction(run, (flag, mask), (result,), ready=_make_ready_check(mask))

    return build


@opcode("match", r"\.(any|all)\.sync\.(b32|b64)")
def _decode_match(_, mode, type_name):
    def build(names, texts):
        results = tuple(map(names.register, split_operand(texts[0])))
        value, mask = names.value(texts[1], DTYPES[type_name]), names.value(texts[2], U32)

        def run(frame):
            members, values = _get_member_mask(frame, mask), frame.get_per_thread(value, DTYPES[type_name])
            equal = pack_lane_masks((_gather_warp_values(frame, values) == values[:, None]).ravel()) & members
            result_values = [equal] if mode == "any" else [equal * (equal == members), equal == members]
            for key, result_value in zip(results, result_values, strict=False):
                _set_collective_result(frame, key, result_value, value, members)

        return Instruction(run, (value, mask), results, ready=_make_ready_check(mask))

    return build


@opcode("redux", r"\.sync\.(add|min|max|and|or|xor)\.([bsu]32)")
def _decode_redux(_, operation, type_name):
    dtype = DTYPES[type_name]
    combine, identity = {
        "add": (np.add, 0),
        "min": (np.minimum, np.iinfo(dtype).max),
        "max": (np.maximum, np.iinfo(dtype).min),
        "and": (np.bitwise_and, -1),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }[operation]

    def build(names, texts):
        result, value, mask = names.register(texts[0]), names.value(texts[1], dtype), names.value(texts[2], U32)

        def run(frame):
            members = _get_member_mask(frame, mask)
            rows = np.where(
                members[:, None] & _LANE_BITS, _gather_warp_values(frame, frame.get(value, dtype)), identity
            )
            _set_collective_result(frame, result, combine.reduce(rows, axis=1, dtype=dtype), value, members)

        return Instruction(run, (value, mask), (result,), ready=_make_ready_check(mask))

    return build


@opcode("activemask", r"\.b32")
def _decode_activemask(_):
    def build(names, texts):
        result = names.register(texts[0])

        def run(frame):
            frame.registers[result] = frame.lane_masks
            frame.set_taint(result, None)

        return Instruction(run, (), (result,))

    return build


@opcode("bar", r"\.warp\.sync")
def _decode_warp_barrier(_):
    def build(names, texts):
        mask = names.value(texts[0], U32)

        def run(frame):
            _get_member_mask(frame, mask)
            frame.batch.order.record_warp_barrier(frame)

        return Instruction(run, (mask,), ready=_make_ready_check(mask))

    return build


def _is_block_ready(frame):
    batch = frame.batch
    alive = np.count_nonzero(batch.alive.reshape(batch.block_count, -1), axis=1)
    return (np.bincount(frame.blocks, minlength=batch.block_count) == alive)[frame.blocks]


def _run_block_barrier(frame):
    batch = frame.batch
    batch.order.record_block_barrier(frame)
    if frame.size == batch.alive_count:
        batch.shared_detector.forget()


@opcode("bar barrier", r"(?:\.cta)?\.sync(?:\.aligned)?")
def _decode_block_barrier(_):
    def build(names, texts):
        if len(texts) != 1:
            raise make_unknown_instruction_fault("barrier with a thread count")
        return Instruction(_run_block_barrier, ready=_is_block_ready)

    return build


@opcode("bar barrier", r"(?:\.cta)?\.red\.(popc|and|or)(?:\.aligned)?\.(?:u32|pred)")
def _decode_reducing_barrier(_, operation):
    def build(names, texts):
        if len(texts) != 3:
            raise make_unknown_instruction_fault("barrier with a thread count")
        result, negated, flag = names.register(texts[0]), texts[2][0] == "!", names.value(texts[2].lstrip("!"), PRED)

        def run(frame):
            def count_per_block(flags):
                return np.bincount(frame.blocks[frame.each(flags)], minlength=frame.batch.block_count)[frame.blocks]

            _run_block_barrier(frame)
            flags = frame.get(flag, PRED) ^ negated
            if operation == "popc":
                result_value = count_per_block(flags).astype(U32)
            else:
                result_value = count_per_block(flags) > 0 if operation == "or" else count_per_block(~flags) == 0
            tainted = count_per_block(frame.get_taint(flag, PRED)) > 0
            frame.registers[result] = result_value
            frame.set_taint(result, make_bit_mask(tainted, U32 if operation == "popc" else PRED))

        return Instruction(run, (flag,), (result,), ready=_is_block_ready)

    return build
