"""The ABI between a host executable's generated code and the host runtime.

The entry is `i1 HOST_ENTRY(ptr pool, ptr bases)`; it returns true if the cancel flag stopped it. `pool` is the
runtime's thread pool. `bases` holds the address of each allocation, then those of the cancel flag and of the custom
call table, then zero: a reference to that last base passes an integer immediate.

Every step has the signature of a kernel, `void (ptr arguments, i32 block, ptr local)`. Stored executables depend on
this ABI, so a change here needs a new format version.
"""

import json

from thunkd_server.executable.thunks import CopyThunk, CustomCallThunk, KernelThunk, MemsetThunk, Thunk

TYPES = """
%Reference = type { i64, i64 }  ; a position in `bases`, and an offset from it
%Step = type { ptr, ptr, i32, i32 }  ; the function, its arguments, the number of blocks, and its own number
"""

RESOLVE_SYMBOL = "thunkd_resolve"
RUN_STEPS_SYMBOL = "thunkd_run_steps"
COPY_SYMBOL = "thunkd_copy"  # a step: source, destination, bytes
MEMSET_SYMBOL = "thunkd_fill"  # a step: 32-bit pattern, destination, bytes
CUSTOM_CALL_SYMBOL = (
    "thunkd_library"  # a step: its entry in the table of calls, then its operands, results and workspace
)

DECLARATIONS = f"""
declare void @{RESOLVE_SYMBOL}(ptr %bases, ptr %references, ptr %addresses, i64 %count)
declare i1 @{RUN_STEPS_SYMBOL}(ptr %pool, ptr %steps, i64 %count)
declare void @{COPY_SYMBOL}(ptr, i32, ptr)
declare void @{MEMSET_SYMBOL}(ptr, i32, ptr)
declare void @{CUSTOM_CALL_SYMBOL}(ptr, i32, ptr)
"""

BLOCK_BYTES = 1 << 17
"""The bytes that one block of a copy or a memset processes."""

CALL_ENTRY_BYTES = 16
"""The call table has one entry of this size per step, by step index."""


def get_cancel_flag_index(allocation_count: int) -> int:
    return allocation_count


def get_call_table_index(allocation_count: int) -> int:
    return allocation_count + 1


def get_zero_base_index(allocation_count: int) -> int:
    return allocation_count + 2


def get_call_block_count(thunk: CustomCallThunk) -> int:
    return json.loads(thunk.settings).get("blocks", 1)


def list_step_thunks(root: Thunk) -> list[Thunk]:
    """Returns the thunk of each step, by step index."""
    return [
        thunk for thunk in root.walk() if isinstance(thunk, KernelThunk | CopyThunk | MemsetThunk | CustomCallThunk)
    ]
