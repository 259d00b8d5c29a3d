"""Putting, launching and fetching on several devices, from each kind of client."""

import asyncio
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import thunkd
import thunkd.aio
import thunkd.jax
from tests.collectives.modules import make_all_reduce
from tests.packaging.readme import ROOT, get_command_output
from tests.service.servers import Server, wait_until
from thunkd import Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_proto.service_pb2_grpc import ThunkdStub

HOSTS = "host:0,host:1,host:2,host:3"
MATRIX = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.mark.parametrize(
    ("sharding", "parts"),
    [
        (Sharding(), [MATRIX] * 4),
        (Sharding.split(4), np.split(MATRIX, 4)),
        (Sharding.split(4, axis=1), np.split(MATRIX, 4, axis=1)),
        (Sharding((1, 2), (1, 0, 0, 1)), [MATRIX[:, 4:], MATRIX[:, :4], MATRIX[:, :4], MATRIX[:, 4:]]),
    ],
)
def test_an_array_is_fetched_by_device_or_joined(client, sharding, parts):
    buffer = client.put(MATRIX, device=HOSTS, sharding=sharding)
    assert (buffer.shape, buffer.device, buffer.sharding) == (MATRIX.shape, HOSTS, sharding)
    np.testing.assert_array_equal(buffer.parts(), parts)
    np.testing.assert_array_equal(buffer.numpy(), MATRIX)


def test_a_large_array_sharded_along_two_dimensions(client):
    array = np.arange(6 * 1002 * 211, dtype=np.int32).reshape(6, 1002, 211)
    buffer = client.put(array, device=HOSTS, sharding=Sharding((2, 2), (0, 2, 1, 3)))
    np.testing.assert_array_equal(buffer.parts()[1], array[3:, :501])
    np.testing.assert_array_equal(buffer.numpy(), array)


def test_devices_are_chosen_and_buffers_freed(server, client):
    assert client.compile(make_all_reduce(2)).device == "cuda:0,cuda:1"
    assert client.compile(make_all_reduce(2), target="host").device == "host:0,host:1"
    executable = client.compile(make_all_reduce(3), device="host:2")
    assert (executable.device, executable.device_count) == ("host:2,host:0,host:1", 3)
    (result,) = executable.launch(executable.put(0, np.ones((3, 4), np.float32)))
    assert result.sharding == executable.result_shardings[0] == Sharding.split(3)
    assert [shard.tolist() for shard in result.parts()] == [[[3] * 4]] * 3

    # The gauge is asynchronous and counts other tests' cached constants, so no earlier reading is a baseline.
    array = np.ones((3, 1 << 21), np.float32)
    executable = client.compile(make_all_reduce(3, size=array.shape[1]), device="host:2")
    (result,) = executable.launch(executable.put(0, array))
    wait_until(lambda: server.get_metric("device_memory_bytes", device="host:2") >= array[0].nbytes)
    result.wait().release()
    wait_until(lambda: server.get_metric("handles", kind="buffer") == 0)
    wait_until(lambda: server.get_metric("device_memory_bytes", device="host:2") < array[0].nbytes)


def test_invalid_shardings_and_devices_are_rejected(client):
    executable = client.compile(make_all_reduce(4, size=8), device=HOSTS)
    with pytest.raises(thunkd.InvalidArgumentError, match=r"must be cut into .+, not copied to each device"):
        executable(client.put(MATRIX, device=HOSTS))
    with pytest.raises(thunkd.InvalidArgumentError, match="is a buffer of host:0"):
        executable(client.put(MATRIX, device="host:0"))
    with pytest.raises(thunkd.InvalidArgumentError, match="cannot be cut"):
        client.put(MATRIX[:3], device=HOSTS, sharding=Sharding.split(4))
    with pytest.raises(thunkd.InvalidArgumentError, match="for 2 devices, not for 4"):
        client.put(MATRIX, device=HOSTS, sharding=Sharding.split(2))
    with pytest.raises(thunkd.InvalidArgumentError, match="name several devices"):
        client.put(MATRIX, sharding=Sharding.split(2))
    for names in ("host:0,host:0", "cuda:0,host:0"):
        with pytest.raises(thunkd.InvalidArgumentError, match="must all differ, and be of one target"):
            client.put(MATRIX, device=names)
    with pytest.raises(thunkd.InvalidArgumentError, match="is for 2 of the devices"):
        client.compile(make_all_reduce(2), device=HOSTS)
    with pytest.raises(thunkd.NotFoundError, match="--host-devices 5"):
        client.compile(make_all_reduce(5), target="host")
    with pytest.raises(thunkd.UnsupportedError, match="needs a session on 8 of the devices"):
        client.compile(make_all_reduce(8), target="sm_80")(np.ones((8, 4), np.float32))
    np.testing.assert_array_equal(executable(MATRIX)[0], [MATRIX.sum(0)] * 4)


def test_asyncio(server):
    async def run():
        async with thunkd.aio.connect(server.address) as client:
            executable = await client.compile(make_all_reduce(4, size=8), target="host")
            (result,) = await executable.launch(await executable.put(0, MATRIX))
            return await result.parts()

    np.testing.assert_array_equal(asyncio.run(run()), [[MATRIX.sum(0)]] * 4)


def test_the_unary_rpcs(server):
    with server.open_channel() as channel:
        stub = ThunkdStub(channel)
        session = stub.OpenSession(pb.OpenSessionRequest(device=HOSTS)).session
        compiled = stub.Compile(
            pb.CompileRequest(session=session, source={"module": make_all_reduce(4, size=8).encode()})
        )
        info = compiled.info
        array = pb.Array(type=info.arguments[0], data=MATRIX.tobytes())
        put = stub.Put(iter([pb.PutRequest(session=session, array=array, sharding=info.argument_shardings[0])]))
        request = pb.ExecuteRequest(session=session, executable=compiled.executable, arguments=[{"buffer": put.buffer}])
        assert stub.Execute(request).results[0].array.data == MATRIX.sum(0).tobytes() * 4
        (shard,) = stub.Fetch(pb.FetchRequest(session=session, buffer=put.buffer, part=2))
        assert (shard.array.type.dims, shard.array.data) == ([1, 8], MATRIX[2].tobytes())
        stub.CloseSession(pb.CloseSessionRequest(session=session))


def test_executables_are_cached_and_prebuilt(client, tmp_path):
    module = make_all_reduce(2, size=5)
    assert [client.compile(module, target="host").stats.cache for _ in range(2)] == ["miss", "memory"]
    (tmp_path / "total.hlo").write_text(module)
    prebuild = [sys.executable, "-m", "thunkd_server.cli.main", "prebuild", "total.hlo", "--target", "host"]
    subprocess.run([*prebuild, "--output", "all.bundle"], cwd=tmp_path, check=True)
    flags = ["--bundle", tmp_path / "all.bundle", "--no-compile", "--host-devices", "2"]
    with Server(tmp_path, *flags) as server, server.connect() as other:
        np.testing.assert_array_equal(other.prebuilt("total")(np.ones((2, 5), np.float32))[0], np.full((2, 5), 2))


def test_jit_of_a_shard_map_needs_no_local_devices(client, devices):
    mesh = thunkd.jax.mesh(i=2)

    def jit(function, in_specs, out_specs):
        mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
        return thunkd.jax.jit(mapped, client=client, device=devices(2))

    centre = jit(lambda x, scale: scale * (x - jax.lax.pmean(x.mean(0), "i")), (P("i"), P()), P("i"))
    rows, scale = jnp.asarray(MATRIX), jnp.float32(2)
    for _ in range(3):  # repeated local arrays are cached on the devices
        centred = centre(rows, scale)
        np.testing.assert_array_equal(centred, 2 * (MATRIX - MATRIX.mean(0)))
    assert centred.buffer.sharding == Sharding.split(2)
    np.testing.assert_array_equal(centre(centred, 0.5), MATRIX - MATRIX.mean(0))

    # An array with another sharding, or on other devices, is resharded.
    np.testing.assert_array_equal(jit(jnp.negative, P(None, "i"), P(None, "i"))(centred), -np.asarray(centred))
    single_device_result = thunkd.jax.jit(jnp.abs, client=client, device=devices(1))(centred)
    np.testing.assert_array_equal(
        centre(single_device_result, 1.0), np.asarray(single_device_result) - np.asarray(single_device_result).mean(0)
    )


def test_data_parallel_training_matches_one_device(server):
    output = get_command_output(sys.executable, ROOT / "examples/train_data_parallel.py", THUNKD_ADDRESS=server.address)
    parallel_losses, single_losses = np.float64(re.findall(r"loss (\S+) together, (\S+) alone", output)).T
    np.testing.assert_allclose(parallel_losses, single_losses, rtol=1e-4)
    assert parallel_losses[-1] < parallel_losses[0] / 4
    assert output.endswith("all-reduces in a step on cuda:0,cuda:1,cuda:2,cuda:3: 1\n")
