"""Loads, stores, address conversions, fences and asynchronous copies."""

from dataclasses import dataclass

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.ptx.instruction import (
    Instruction,
    PureOperation,
    make_uniform,
    make_unknown_instruction_fault,
    opcode,
    split_operand,
)
from tests.sim.ptx.races import READ_ONLY, STRONG
from tests.sim.ptx.spaces import WINDOW_SHIFT, WINDOWS, MultipleRegionsError, load_values, resolve_access, store_values
from tests.sim.ptx.types import DTYPES, PRED, S8, S32, S64, SIGNED, U32, get_mask_dtype

SCOPE = r"cta|cluster|gpu|sys"
_SPACE = r"global|const|shared(?:::cta)?|local|param(?:::entry|::func)?"
_HINT = r"ca|cg|cs|lu|cv|wb|wt|weak|L1::\w+|L2::(?:64B|128B|256B|evict_\w+)"
_MODIFIERS = rf"((?:\.(?:{_SPACE}|{SCOPE}|{_HINT}|volatile|relaxed|acquire|release|nc))*)"
_SHAPE = r"(?:\.v([248]))?\.([bsu](?:8|16|32|64)|f32|f64)"


@dataclass(frozen=True)
class Modifiers:
    space: str | None
    flags: int
    acquires: bool
    releases: bool
    scope: str

    @classmethod
    def parse(cls, text):
        tokens = {word.partition("::")[0] for word in text.split(".")}
        space = next(iter(tokens & {"global", "const", "shared", "local", "param"}), None)
        strong = tokens & {"volatile", "relaxed", "acquire", "release", "acq_rel"}
        return cls(
            "global" if space == "const" else space,
            (STRONG if strong else 0) | (READ_ONLY if "nc" in tokens else 0),
            bool(tokens & {"acquire", "acq_rel", "sc"}),
            bool(tokens & {"release", "acq_rel", "sc"}),
            "cta" if tokens & {"cta", "cluster"} else "gpu",
        )

    def declare(self, names):
        if self.acquires or self.releases:
            names.program.fence_scopes.add(self.scope)


class Address:
    """An operand `[base+offset]`."""

    def __init__(self, names, text, space):
        base, plus, offset = text[1:-1].replace(" ", "").partition("+")
        # The parameters of a device function live in local memory.
        self.space = "local" if space == "param" and names.is_call_parameter(base) else space
        self.key = names.value(base, S64)
        self.offset = int(offset, 0) if plus else 0

    def of(self, frame):
        if frame.taint:
            frame.require_written(self.key, "an address")
        base = frame.registers[self.key]
        if base.itemsize == 4:
            base = base.view(S32)
            return (base + self.offset if self.offset else base).astype(S64)
        if base.dtype is not S64:
            base = base.view(S64)
        return base + self.offset if self.offset else base

    def locate(self, frame, width):
        return resolve_access(frame, self.space, self.of(frame), width)


def make_memory_instruction(access, reads, writes=()):
    """An Instruction that runs once for each region, if its threads address several."""

    def run(frame):
        try:
            access(frame)
        except MultipleRegionsError as error:
            frame.execute_where(error.first, instruction)
            frame.execute_where(~error.first, instruction)

    instruction = Instruction(run, tuple(reads), tuple(writes))
    return instruction


def _split_columns(rows):
    return rows.T if rows.ndim == 2 else (rows,)


def set_results(frame, keys, values, unwritten):
    frame.registers.update(zip(keys, _split_columns(values), strict=True))
    if unwritten is not None:
        for key, bits in zip(keys, _split_columns(unwritten), strict=True):
            frame.set_taint(key, bits)
    elif frame.taint:
        for key in keys:
            frame.taint.pop(key, None)


def _stack_columns(columns, size):
    if len(columns) == 1:
        return columns[0]
    rows = np.empty((size, len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows


def get_operands(frame, keys, dtype):
    """The registers `keys` as the columns of an array, and likewise their taint or None."""
    bits = get_mask_dtype(dtype)
    values = _stack_columns([frame.get(key, bits) for key in keys], frame.size)
    if not frame.taint or frame.taint.keys().isdisjoint(keys):
        return values, None
    unwritten = _stack_columns([frame.get_taint(key, bits) for key in keys], frame.size)
    return values, unwritten if np.count_nonzero(unwritten) else None


@opcode("ld ldu", _MODIFIERS + _SHAPE)
def _decode_ld(_, modifier_text, vector, type_name):
    modifiers = Modifiers.parse(modifier_text)
    count, dtype, flags = int(vector or 1), DTYPES[type_name], modifiers.flags
    bits, width = get_mask_dtype(dtype), count * dtype.itemsize

    def build(names, texts):
        modifiers.declare(names)
        keys = [names.register(text) for text in split_operand(texts[0])]
        address = Address(names, texts[1], modifiers.space)
        if flags & STRONG and address.space != "shared":
            names.program.may_spin = True
        register_size = max(names.types[key].itemsize for key in keys)
        extended_dtype = SIGNED[register_size] if register_size > dtype.itemsize else None
        narrow_dtype = dtype if type_name[0] == "s" else np.dtype(f"u{dtype.itemsize}")

        def access(frame):
            values, unwritten = load_values(frame, address.locate(frame, width), bits, count, flags)
            if extended_dtype is not None:
                values = values.view(narrow_dtype).astype(extended_dtype)
                unwritten = None if unwritten is None else unwritten.view(narrow_dtype).astype(extended_dtype)
            set_results(frame, keys, values, unwritten)
            if modifiers.acquires:
                frame.batch.order.fence_states[modifiers.scope].acquire(frame)

        return make_memory_instruction(access, [address.key], keys)

    return build


@opcode("st", _MODIFIERS + _SHAPE)
def _decode_st(_, modifier_text, vector, type_name):
    modifiers = Modifiers.parse(modifier_text)
    dtype = DTYPES[type_name]
    width = int(vector or 1) * dtype.itemsize

    def build(names, texts):
        modifiers.declare(names)
        address = Address(names, texts[0], modifiers.space)
        keys = [names.value(text, dtype) for text in split_operand(texts[1])]
        if address.space == "param" or modifiers.flags & READ_ONLY:
            raise make_unknown_instruction_fault("store to read-only memory")
        names.program.record_store(address.space, width)

        def access(frame):
            resolved = address.locate(frame, width)
            if modifiers.releases:
                frame.batch.order.fence_states[modifiers.scope].release(frame)
            store_values(frame, resolved, *get_operands(frame, keys, dtype), modifiers.flags)

        return make_memory_instruction(access, [address.key, *keys])

    return build


@opcode("cvta", rf"(\.to)?\.({_SPACE})\.u64")
def _decode_cvta(_, to_space, space):
    window = WINDOWS.get(space.partition("::")[0], 0)
    if not window:
        return make_uniform(lambda address: address, S64, 1)
    return make_uniform(lambda address: address - window if to_space else address + window, S64, 1)


@opcode("isspacep", r"\.(global|shared|local)")
def _decode_isspacep(_, space):
    def compute(address):
        inside = {name: address >> WINDOW_SHIFT == base >> WINDOW_SHIFT for name, base in WINDOWS.items()}
        return ~(inside["shared"] | inside["local"]) if space == "global" else inside[space]

    return PureOperation(compute, (PRED,), (S64,))


@opcode("prefetch", r"(?:\.global|\.local)?\.L[12](?:::evict_\w+)?")
def _decode_prefetch(_):
    return lambda names, texts: Instruction(lambda frame: None)


@opcode("membar", r"()\.(cta|gl|sys)")
@opcode("fence", rf"(\.sc|\.acq_rel|\.acquire|\.release)?\.({SCOPE})")
def _decode_fence(_, semantics, scope):
    modifiers = Modifiers.parse(f"{semantics or '.acq_rel'}.{scope}")

    def run(frame):
        fence_state = frame.batch.order.fence_states[modifiers.scope]
        if modifiers.acquires:
            fence_state.acquire(frame)
        if modifiers.releases:
            fence_state.release(frame)

    def build(names, texts):
        modifiers.declare(names)
        return Instruction(run)

    return build


@dataclass
class PendingCopy:
    """Bytes that cp.async has read, and that reach shared memory only when their thread waits."""

    threads: np.ndarray
    groups: np.ndarray
    addresses: np.ndarray
    values: np.ndarray
    unwritten: np.ndarray

    def select(self, mask):
        return PendingCopy(*(column[mask] for column in vars(self).values()))


def _read_prefix(frame, addresses, sizes, width):
    """Returns `sizes` bytes from each address, zero-filled to `width`, and the mask of their unwritten bits."""
    values, unwritten = np.zeros((2, frame.size, width), S8)
    if np.count_nonzero((sizes > width) | ((addresses & (width - 1) != 0) & (sizes > 0))):
        raise Fault("misaligned cp.async, or its source size is above its copy size", Result.MISALIGNED_ADDRESS)

    def read(mask, offset, count):
        (selection,) = mask.nonzero()
        if not len(selection):
            return
        subframe = frame if len(selection) == frame.size else frame.subset(selection)
        try:
            loaded, loaded_taint = load_values(
                subframe, resolve_access(subframe, "global", addresses[selection] + offset, count), S8, count
            )
        except MultipleRegionsError as error:
            first = np.zeros_like(mask)
            first[selection[error.first]] = True
            read(first, offset, count)
            read(mask & ~first, offset, count)
            return
        values[selection, offset : offset + count] = loaded.reshape(-1, count)
        if loaded_taint is not None:
            unwritten[selection, offset : offset + count] = loaded_taint.reshape(-1, count)

    read(sizes == width, 0, width)
    partial = sizes % width
    for offset in range(int(partial.max())):
        read(partial > offset, offset, 1)
    return values.view(S32), unwritten.view(S32)


@opcode("cp", r"\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?")
def _decode_cp_async(_, cache_level):
    def build(names, texts):
        target, source = Address(names, texts[0], "shared"), Address(names, texts[1], "global")
        width = int(texts[2], 0)
        if width not in ((4, 8, 16) if cache_level == "ca" else (16,)):
            raise make_unknown_instruction_fault(f"cp.async.{cache_level} of {width} bytes")
        size = names.value(texts[3] if len(texts) > 3 else texts[2], U32)
        ignores_source = names.types.get(size) is PRED
        names.program.record_store("shared", width)

        def run(frame):
            frame.require_written(size, "the size of a copy")
            sizes = ~frame.get_per_thread(size, PRED) * width if ignores_source else frame.get_per_thread(size, U32)
            values, unwritten = _read_prefix(frame, frame.each(source.of(frame)), sizes, width)
            addresses = frame.each(target.of(frame))
            in_flight = np.full_like(values, -1)
            store_values(
                frame, resolve_access(frame, "shared", addresses, width), *map(_to_store_rows, (in_flight, in_flight))
            )
            batch = frame.batch
            groups = batch.committed_groups[frame.threads]
            batch.copies.append(PendingCopy(frame.threads, groups, addresses, values, unwritten))

        return Instruction(run, (target.key, source.key, size))

    return build


def _to_store_rows(words):
    return words[:, 0] if words.shape[1] == 1 else words


def _commit_copy_group(frame):
    frame.batch.committed_groups[frame.threads] += 1


def _complete_copies(frame, max_pending_groups):
    batch = frame.batch
    still_pending = []
    for copy in batch.copies:
        indices = frame.positions[copy.threads]
        due = (indices >= 0) & (copy.groups < batch.committed_groups[copy.threads] - max_pending_groups)
        count = np.count_nonzero(due)
        if count < len(due):
            still_pending.append(copy.select(~due) if count else copy)
        if count:
            completed = copy if count == len(due) else copy.select(due)
            subframe = frame if count == frame.size else frame.subset(indices[due])
            resolved = resolve_access(subframe, "shared", completed.addresses, 4 * completed.values.shape[1])
            store_values(subframe, resolved, _to_store_rows(completed.values), _to_store_rows(completed.unwritten))
    batch.copies = still_pending


@opcode("cp", r"\.async\.(commit_group|wait_group|wait_all)")
def _decode_cp_async_group(_, action):
    def build(names, texts):
        def run(frame):
            if action != "wait_group":
                _commit_copy_group(frame)
            if action != "commit_group":
                _complete_copies(frame, int(texts[0], 0) if texts else 0)

        return Instruction(run)

    return build
