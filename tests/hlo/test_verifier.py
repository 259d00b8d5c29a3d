import re

import pytest

from tests.hlo.modules import EVERY_OPCODE, parse_entry
from thunkd.errors import InvalidModuleError
from thunkd_server.hlo.loader import load_module
from thunkd_server.hlo.verifier import verify_module

VALUES = """
x = f32[2,3] parameter(0)
indices = s32[4,1] parameter(1)
image = f32[1,5,2] parameter(2)
pair = (f32[], s32[]) parameter(3)
zero = f32[] constant(0)
at = s32[] constant(0)
"""
GATHER = "gather(x, indices), index_vector_dim=1, "
ROWS = "offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}"
BATCHED = "offset_dims={1}, start_index_map={1}, operand_batching_dims={0}, start_indices_batching_dims={0}"
SCATTER = "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum"

INVALID_INSTRUCTIONS = {
    "f32[3,2] negate(x)": "its shape must be f32[2,3], but is declared as f32[3,2]",
    "f32[2,3] add(x)": "expected 2 operands, got 1",
    "f32[2,3] add(x, zero)": "operands must have one shape, got f32[2,3] and f32[]",
    "f32[2,3] not(x)": "an operand is f32[2,3], but its type must be one of pred, s16",
    "f32[2,3] negate(x), to_apply=sum": "expected 0 called computations, got 1",
    "pred[] compare(at, at), direction=UP": "direction must be one of",
    "f32[2,3] select(x, x, x)": "the condition must be pred[2,3]",
    "f64[2] bitcast-convert(x)": "the last dimension of f32[2,3] must be 2",
    "pred[2,3,32] bitcast-convert(x)": "pred has no defined bits",
    "f32[7] reshape(x)": "different numbers of elements",
    "f64[2,3] bitcast(x)": "differ in size",
    "f32[3,2] broadcast(x), dimensions={0,1}": "must have the sizes of f32[2,3]",
    "f32[2,2] transpose(x), dimensions={0,0}": "dimensions must be distinct and below the rank 2, got [0, 0]",
    "f32[2] iota(), iota_dimension=-1": "iota_dimension must be distinct and below the rank 1",
    "f32[2,3] slice(x), slice={[0:2], [1:4]}": "[1:4:1] is no range of a dimension of size 3",
    "f32[0,3] pad(x, zero), padding=-3_0x0_0": "negative padding removes more",
    "f32[2,3] pad(x, zero), padding=-9223372036854775807_9223372036854775807x0_0": "must be below 2^48",
    "f32[6,3] concatenate(x, indices), dimensions={0}": "cannot be joined along dimension 0",
    "f32[2,4] dynamic-slice(x, at, at), dynamic_slice_sizes={2,4}": "a slice of sizes [2, 4] does not fit",
    "f32[2,3] dynamic-update-slice(x, x, at, zero)": "a start index must be a scalar integer",
    f"f32[4,4] {GATHER}{ROWS}, slice_sizes={{1,4}}": "does not fit in f32[2,3]",
    f"f32[4,3] {GATHER}{ROWS}, slice_sizes={{0,3}}": "must have slice size 1",
    f"f32[4,3] {GATHER}start_index_map={{0,1}}, slice_sizes={{1,3}}": "the index map must have 1 entries",
    f"f32[4,3] {GATHER}{BATCHED}, slice_sizes={{1,3}}": "f32[2,3] and s32[4,1] must have equal sizes",
    f"f32[2,3] scatter(x, indices, x), update_window_dims={{1}}, {SCATTER}": "must have the sizes [4]",
    f"f32[2,3] scatter(x, indices, f32[4,4] broadcast(zero)), update_window_dims={{1}}, {SCATTER}": "do not fit",
    "f32[2] reduce(x, at), dimensions={1}, to_apply=sum": "the initial value must be f32[], got s32[]",
    "f32[2] reduce(x, zero), dimensions={1}, to_apply=less": "computation 'less' must return f32[], but returns pred[]",
    "f32[2,3] reduce-window(x, zero), window={size=1x1 stride=0x1}, to_apply=sum": "must be positive",
    "s32[4,1] sort(indices), dimensions={0}, to_apply=less": "computation 'less' must take (s32[], s32[])",
    "(f32[2,4], s32[2,4]) topk(x), k=4": "cannot take 4 from the last dimension",
    "f32[2,3] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}": "must have equal sizes",
    "f32[1,5,2] convolution(image, image), window={size=1}, dim_labels=b0f_0io->b0f": "takes 5 input features, got 2",
    "f32[2,3] cholesky(x)": "expected square matrices",
    "c64[2,3] fft(x), fft_type=RFFT, fft_length={4}": "the operand must be f32[2,4]",
    "f32[] get-tuple-element(pair), index=2": "(f32[], s32[]) has no element 2",
    "f32[] while(zero), condition=less, body=sum": "computation 'less' must take (f32[])",
    "f32[] conditional(at, zero, zero), branch_computations={sum}": "an operand for each of the 1 branches",
    "f32[] call(zero, at), to_apply=sum": "must take (f32[], s32[])",
    'f32[9] custom-call(x), custom_call_target="f", output_to_operand_aliasing={{}: (0, {})}': "must be f32[2,3]",
    "f32[2,3] all-reduce(x), replica_groups={{0,2}}, to_apply=sum": "must name each of 0 to 1 once",
    "f32[6,3] all-gather(x), replica_groups={{0,1}}, dimensions={0}": "groups of 3, but a replica group has 2",
}


@pytest.mark.parametrize(("text", "message"), INVALID_INSTRUCTIONS.items(), ids=range(len(INVALID_INSTRUCTIONS)))
def test_an_error_names_the_instruction_and_what_was_expected(text, message):
    with pytest.raises(InvalidModuleError, match=rf"instruction 'bad' .* from model\.py:7: .*{re.escape(message)}"):
        parse_entry(f'{VALUES}bad = {text}, metadata={{source_file="model.py" source_line=7}}')


@pytest.mark.parametrize(
    ("body", "header", "message"),
    [
        ("x = f32[2,3]{1,1} parameter(0)", "", "[1, 1] is no layout of f32[2,3]"),
        ("x = f32[-2] parameter(0)", "", "negative dimension"),
        ("x = f32[2] parameter(1)", "", "must be numbered 0 to 0"),
        (VALUES, ", buffer_donor={(9, {})}", "parameter 9 is donated but does not exist"),
        (VALUES, ", buffer_donor={(3, {})}", "only arrays can be donated"),
        (VALUES, ", buffer_donor={(0, {}), (0, {})}", "donated twice"),
        (VALUES, ", input_output_alias={{}: (0, {})}", "the output s32[] cannot alias f32[2,3]"),
        (VALUES, ", input_output_alias={{}: (3, {0}), {}: (3, {1})}", "an output aliases two parameters"),
    ],
    ids=range(8),
)
def test_layouts_parameters_and_donations(body, header, message):
    with pytest.raises(InvalidModuleError, match=re.escape(message)):
        parse_entry(body, header)


def test_what_a_pass_could_break():
    def assert_invalid(mutate, message):
        module = parse_entry("x = f32[] parameter(0)\ny = f32[] negate(x)\nz = f32[] call(x, y), to_apply=sum")
        verify_module(module)
        mutate(module.entry, module.entry.root.operands[1])
        with pytest.raises(InvalidModuleError, match=message):
            verify_module(module)

    verify_module(load_module(EVERY_OPCODE.encode()))
    assert_invalid(lambda main, y: setattr(y, "operands", (main.root,)), "depends on itself")
    assert_invalid(lambda main, y: setattr(main.root, "called", (main,)), "'main' calls itself")
    assert_invalid(lambda main, y: setattr(y, "attrs", {"k": 1}), "'y' .*expected the attributes")
    assert_invalid(lambda main, y: setattr(main, "parameters", ()), "does not list its parameters")
