"""Rewrites that are profitable only if an instruction has no other users, which a rule cannot check."""

from collections.abc import Callable, Mapping, Sequence

from thunkd_server.compiler.passes.op_builder import HloOp, build_op
from thunkd_server.compiler.passes.rewriter import Rule
from thunkd_server.compiler.passes.simplify.dot_simplifier import fold_transpose_of_dot
from thunkd_server.compiler.passes.simplify.reduction_simplifier import merge_nested_reduces
from thunkd_server.hlo.ir import Instruction, build_user_map

Users = Mapping[Instruction, Sequence[Instruction]]
Replacements = dict[Instruction, Instruction]

_MAX_TOP_K = 128


def _restrict_to_single_user(rule: Rule, user_opcode: str) -> Callable[[Instruction, Users], Replacements]:
    def apply_rule(instruction: Instruction, users: Users) -> Replacements:
        direct_users = users[instruction]
        if (
            len(direct_users) != 1
            or direct_users[0].opcode != user_opcode
            or direct_users[0].operands[0] is not instruction
        ):
            return {}
        replacement = rule(direct_users[0])
        return {} if replacement is None else {direct_users[0]: replacement}

    return apply_rule


def _get_top_k_direction(sort: Instruction) -> str | None:
    """Returns "GT" or "LT" if a top-k produces an order that is valid for `sort`, otherwise None."""
    (key, *payloads), (comparator,) = sort.operands, sort.called
    compare, last_dim = comparator.root, key.shape.rank - 1
    if compare.opcode != "compare" or compare.operands != comparator.parameters[:2]:
        return None
    if any(payload.opcode != "iota" or payload.attrs["dimension"] != last_dim for payload in payloads):
        return None
    # A top-k distinguishes -0 from +0, whereas a stable sort without total order must preserve their input order.
    if sort.attrs["is_stable"] and key.shape.dtype.is_float and not compare.attrs["total_order"]:
        return None
    return compare.attrs["direction"] if compare.attrs["direction"] in ("GT", "LT") else None


def _rewrite_sort_as_top_k(sort: Instruction, users: Users) -> Replacements:
    """Rewrites `sort` as a top-k if only its first k elements are used. JAX lowers approx_max_k this way."""
    direction = _get_top_k_direction(sort)
    outputs = users[sort] if sort.shape.is_tuple else [sort]
    output_users = [user for output in outputs for user in users[output]]
    if direction is None or not output_users or any(user.opcode != "slice" for user in output_users):
        return {}
    if sort.shape.is_tuple and any(output.opcode != "get-tuple-element" for output in outputs):
        return {}
    k = max(user.attrs["slices"][-1].limit for user in output_users)
    if k > min(_MAX_TOP_K, sort.operands[0].shape.dims[-1] // 2):
        return {}
    values, indices = build_op("topk", HloOp(sort.operands[0]), k=k, largest=direction == "GT").unpack_tuple()
    replacements: Replacements = {}
    for output in outputs:
        top_k_output = indices.astype(output.shape.dtype) if output.attrs.get("index") else values
        replacements.update((user, top_k_output.slice(user.attrs["slices"]).instruction) for user in users[output])
    return replacements


_REWRITES_BY_OPCODE = {
    "reduce": _restrict_to_single_user(merge_nested_reduces, "reduce"),
    "dot": _restrict_to_single_user(fold_transpose_of_dot, "transpose"),
    "sort": _rewrite_sort_as_top_k,
}


def find_single_user_rewrites(instructions: list[Instruction]) -> Replacements:
    candidates = [instruction for instruction in instructions if instruction.opcode in _REWRITES_BY_OPCODE]
    users = build_user_map(instructions) if candidates else {}
    replacements: Replacements = {}
    for instruction in candidates:
        replacements.update(_REWRITES_BY_OPCODE[instruction.opcode](instruction, users))
    return replacements
