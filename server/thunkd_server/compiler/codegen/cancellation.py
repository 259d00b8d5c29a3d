"""Emits polls of the cancel flag in long-running kernels. Short kernels do not poll."""

from thunkd_server.compiler.codegen.builder import IRBuilder, Value

LONG_LOOP_OPERATIONS = 2**22
"""A loop in which one thread may execute more operations than this polls the flag."""

LONG_LAUNCH_OPERATIONS = 2**41
"""In a GPU launch with more operations than this, each block polls on entry. The host thread pool always polls."""

OPERATIONS_BETWEEN_POLLS = 2**18

_BLOCK_SYNCHRONIZATION = "@llvm.nvvm.barrier."
_WARP_SYNCHRONIZATION = (".sync", "ldmatrix", ".mma.")
_GRID_SYNCHRONIZATION = ("ld.acquire", "red.release")


def read_flag(builder: IRBuilder, on_gpu: bool) -> Value:
    address_space = " addrspace(1)" if on_gpu else ""
    return builder.emit_with_side_effect(
        f"load atomic i32, ptr{address_space} %cancel monotonic, align 4", "i32"
    ).not_equals(0)


def can_skip(code: str) -> bool:
    """Whether no other block waits for `code`."""
    return not any(marker in code for marker in _GRID_SYNCHRONIZATION)


def read_flag_uniformly(builder: IRBuilder, code: str) -> Value:
    """Reads the flag on a GPU. All threads that synchronize within `code` get one value, so they skip it together."""
    is_set = read_flag(builder, on_gpu=True)
    if _BLOCK_SYNCHRONIZATION in code:
        return builder.emit_with_side_effect(
            f"call i1 @llvm.nvvm.barrier.cta.red.or.aligned.all(i32 0, {is_set})", "i1"
        )
    if any(marker in code for marker in _WARP_SYNCHRONIZATION):
        shuffle = f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, {is_set.cast('zext', 'i32')}, i32 0, i32 31)"
        return builder.emit_with_side_effect(shuffle, "i32").not_equals(0)
    return is_set
