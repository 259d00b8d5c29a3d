"""Compilation of multi-device modules."""

import pytest

from tests.collectives.modules import make_replicated
from tests.support.run import compile_hlo, parse_hlo, run_module
from thunkd.errors import InvalidArgumentError, InvalidModuleError, LimitError
from thunkd_server.compiler.passes.spmd.all_reduce_combiner import MAX_COMBINED_BYTES
from thunkd_server.executable.collectives import get_collective_name
from thunkd_server.executable.serialization import deserialize_executable, serialize_executable
from thunkd_server.executable.stats import compute_stats


def get_operand_counts(body):
    thunks = compile_hlo(make_replicated(body, 4)).thunks.walk()
    return sorted(len(thunk.operands) for thunk in thunks if get_collective_name(thunk))


def make_all_reduces(*sizes, groups=None):
    lines = []
    for index, size in enumerate(sizes):
        replica_groups = groups[index] if groups else "{}"
        lines.append(f"x{index} = f32[{size}] parameter({index})")
        lines.append(f"y{index} = f32[{size}] all-reduce(x{index}), replica_groups={replica_groups}, to_apply=add")
    shape, names = ", ".join(f"f32[{size}]" for size in sizes), ", ".join(f"y{n}" for n in range(len(sizes)))
    return "\n".join([*lines, f"ROOT r = ({shape}) tuple({names})"])


def test_small_all_reduces_are_combined():
    assert get_operand_counts(make_all_reduces(*range(1, 41))) == [40]
    assert get_operand_counts(make_all_reduces(MAX_COMBINED_BYTES // 4, 5, 6)) == [1, 2]
    assert get_operand_counts(make_all_reduces(1, 2, 3, groups=["{}", "{{0,1},{2,3}}", "{{0,1,2,3}}"])) == [1, 2]


def test_dependent_all_reduces_are_not_combined():
    body = """x = f32[4] parameter(0)  y = f32[4] parameter(1)
    a = f32[4] all-reduce(x), to_apply=add  b = f32[4] all-reduce(y), to_apply=add
    c = f32[4] all-reduce(f32[4] sine(a)), to_apply=add  d = f32[4] all-reduce(f32[4] sine(b)), to_apply=add
    ROOT e = f32[4] all-reduce(f32[4] add(c, d)), to_apply=add"""
    assert get_operand_counts(body) == [1, 2, 2]


@pytest.mark.parametrize("name", ["loop/4", "long-loop/2"])
def test_the_reduce_scatter_loop_copies_nothing(cases, device, name):
    executable = compile_hlo(cases[name]["module"], device)
    assert "copy" not in compute_stats(executable).thunks
    for thunk in filter(get_collective_name, executable.thunks.walk()):
        arrays = (*thunk.operands, *thunk.results)
        assert [executable.allocations[array.buffer.allocation].kind for array in arrays] == ["window", "window"]
    assert compute_stats(executable).thunks["reduce-scatter"] >= 1
    assert deserialize_executable(serialize_executable(executable)).spread == executable.spread


def test_kernels_do_not_wait_for_the_buffers_of_a_collective():
    body = """x = f32[512,512] parameter(0)  zero = f32[] constant(0)
    a = f32[512,512] all-reduce(f32[512,512] sine(x)), to_apply=add
    r0 = f32[512,512] reverse(a), dimensions={0}  b = f32[512,512] all-reduce(r0), to_apply=add
    c = f32[512,512] collective-permute(f32[512,512] cosine(b)), source_target_pairs={{0,1}}
    ROOT r = f32[512] reduce(c, zero), dimensions={1}, to_apply=add"""
    collectives = filter(get_collective_name, compile_hlo(make_replicated(body, 2), "sim").thunks.walk())
    buffers = [array.buffer for thunk in collectives for array in (*thunk.operands, *thunk.results)]
    assert len(set(buffers)) >= 5  # of six, since the cosine may overwrite what it reads


def test_counts_that_a_module_does_not_declare_are_derived():
    def get_device_count(line):
        return compile_hlo(make_replicated(f"x = f32[4] parameter(0)\nROOT y = {line}", 1)).spread.devices

    assert get_device_count("f32[4] all-reduce(x), replica_groups={{0,2},{1}}, to_apply=add") == 3
    assert get_device_count("f32[8] all-gather(x), dimensions={0}") == 2
    assert get_device_count("f32[4] collective-permute(x), channel_id=1, source_target_pairs={{0,4}}") == 5


@pytest.mark.parametrize(
    ("line", "replicas", "error", "message"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0,1}}, to_apply=add", 4, InvalidModuleError, "the 4 ids"),
        ("f32[4] collective-permute(x), source_target_pairs={{0,2}}", 2, InvalidModuleError, "the 2 ids"),
        ("f32[8] all-gather(x), dimensions={0}", 4, InvalidModuleError, "groups of 2, not 4"),
        ("f32[4] all-to-all(x), dimensions={0}", 3, InvalidModuleError, "does not split"),
        ("f32[4] all-reduce(x), to_apply=add", 100, LimitError, "the limit is 64"),
    ],
)
def test_invalid_collectives_are_rejected(line, replicas, error, message):
    with pytest.raises(error, match=message):
        compile_hlo(make_replicated(f"x = f32[4] parameter(0)\nROOT y = {line}", replicas))


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ('<@mesh, [{\\"i\\", \\"i\\"}]>', "every tile"),
        ('<@mesh, [{}, {\\"i\\"}]>', "cannot be cut"),
        ("<@mesh, [{}]>", "is not a part of"),
        ("", "a sharding and a result for each operand"),
    ],
)
def test_a_malformed_shard_map(sharding, message):
    def make_boundary_call(shape, operand, target, name, value):
        attributes = f'xla.sdy.manual_axes="{{\\"i\\"}}",xla.sdy.{name}="{value}"'
        call = f'{shape} custom-call({operand}), custom_call_target="xla.sdy.{target}"'
        return f"{call}, frontend_attributes={{{attributes}}}"

    valid_sharding = '<@mesh, [{\\"i\\"}]>'
    body = f"""x = f32[4] parameter(0)
    part = {make_boundary_call("f32[2]", "x", "GlobalToLocalShape", "in_shardings", sharding)}
    ROOT y = {make_boundary_call("f32[4]", "part", "LocalToGlobalShape", "out_shardings", valid_sharding)}"""
    header = ', frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["i"=2]>}}'
    with pytest.raises(InvalidModuleError, match=message):
        compile_hlo(parse_hlo(make_replicated(body, 1, header=header)))


def test_a_single_device_rejects_the_executable(device):
    with pytest.raises(InvalidArgumentError, match="runs on 2 devices at once"):
        run_module(make_replicated("ROOT id = u32[] replica-id()", 2), [], device)
