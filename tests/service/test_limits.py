import asyncio

import grpc
import numpy as np
import pytest

import thunkd
import thunkd.aio
from tests.service import limits_table, modules
from tests.service.servers import Server, wait_until
from thunkd_proto import service_pb2 as pb
from thunkd_proto.service_pb2_grpc import ThunkdStub
from thunkd_server.service.settings import Settings

X = np.arange(4, dtype=np.float32)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """A server with low limits, set by file, environment and flags.

    Where two sources name one setting, the one with higher precedence has the lower value.
    """
    directory = tmp_path_factory.mktemp("tight")
    (directory / "thunkd.toml").write_text(
        'max-module-bytes = "64KiB"\nmax_instructions = 9999\nmax-memory-per-client = "1GiB"\n'
        "run-timeout = 0.5\nmax-run-timeout = 1\nsession-idle-timeout = 0.5\nmax-queued-requests = 3\n"
        "max-sessions = 6\nmax-executable-bytes-per-client = 20000\nmax-queued-compiles = 1\n"
    )
    environment = {"THUNKD_MAX_INSTRUCTIONS": "100", "THUNKD_MAX_HANDLES_PER_CLIENT": "9999"}
    flags = ["--config", directory / "thunkd.toml", "--max-handles-per-client", 20, "--max-memory-per-client", "1MiB"]
    with Server(directory, *flags, environment=environment) as server:
        yield server


@pytest.fixture
def limited(tight):
    with tight.connect() as client:
        yield client


def test_module_size_and_instruction_count(limited):
    with pytest.raises(thunkd.LimitError, match="max_module_bytes"):
        limited.compile(modules.make_affine() + " " * 70_000)
    with pytest.raises(thunkd.LimitError, match="max_instructions"):
        limited.compile(modules.make_chain(200))


def test_a_huge_module_is_rejected_before_it_is_sent(server):
    compile_command = pb.CompileCommand(id=1, executable=1, module_size=1 << 40)
    with server.open_channel() as channel:
        requests = [pb.SessionRequest(open=pb.OpenSessionRequest()), pb.SessionRequest(compile=compile_command)]
        _, response = ThunkdStub(channel).Session(iter(requests))
    assert (response.error.kind, "max_module_bytes" in response.error.message) == ("LimitError", True)


def test_nesting_depth(client):
    with pytest.raises(thunkd.LimitError, match="max_nesting_depth"):
        client.compile(modules.make_identity("(" * 5000 + "f32[]" + ")" * 5000))


def test_a_huge_constant_expression_is_not_folded(client):
    module = (
        "HloModule m\nENTRY e {\n i = s32[2000000000] iota(), iota_dimension=0\n ROOT r = s32[2000000000] add(i, i)\n}"
    )
    assert client.compile(module).stats.launches == 1


def test_memory_per_client(tight, limited):
    over_half_quota = np.zeros(600_000, np.uint8)
    retained = limited.put(over_half_quota)
    for action in (lambda: limited.put(over_half_quota), lambda: limited.compile(modules.make_fill(200_000))(1)):
        with pytest.raises(thunkd.LimitError, match="max_memory_per_client"):
            action()
    with tight.connect() as other:
        other.put(over_half_quota)
    del retained
    assert limited.compile(modules.make_fill(200_000))(1)[0].all()


def test_freed_memory_returns_to_the_clients_quota(limited):
    donating, array = limited.compile(modules.make_affine(1, 30_000, donate=True)), np.ones(30_000, np.float32)
    state = limited.put(array)
    for _ in range(40):
        (state,) = donating.launch(state, array)
        donating(array, state)
    assert state.numpy()[0] == 41
    del state
    limited.put(np.zeros(1 << 20, np.uint8))


def test_handles_per_client(limited):
    executable = limited.compile(modules.make_affine(2))
    retained = [limited.put(X) for _ in range(19)]
    for action in (
        lambda: limited.put(X),
        lambda: executable.launch(X, X)[0].wait(),
        lambda: limited.compile(modules.make_affine()),
    ):
        with pytest.raises(thunkd.LimitError, match="max_handles_per_client"):
            action()
    retained.pop()
    assert executable.launch(X, X)[0].numpy().tolist() == (3 * X).tolist()


def test_executable_bytes_per_client(limited):
    values = ", ".join(map(str, range(6000)))
    large = limited.compile(f"HloModule m\nENTRY e {{\n ROOT c = s32[6000] constant({{{values}}})\n}}")
    with pytest.raises(thunkd.LimitError, match="max_executable_bytes_per_client"):
        large()


def test_a_run_has_a_default_and_a_maximum_timeout(limited):
    loop = limited.compile(modules.LOOP)
    with pytest.raises(thunkd.DeadlineExceededError, match=r"its run_timeout of 0\.5 s"):
        loop(1, -1)
    with pytest.raises(thunkd.DeadlineExceededError, match="its max_run_timeout of 1 s"):
        loop(1, -1, timeout=1000)


def test_sessions_are_limited_and_an_idle_one_expires(tight):
    wait_until(lambda: tight.get_metric("sessions") == 0)
    with tight.open_channel() as channel, pytest.raises(grpc.RpcError) as caught:
        for _ in range(100):
            ThunkdStub(channel).OpenSession(pb.OpenSessionRequest())
    assert (caught.value.code().name, "max_sessions" in caught.value.details()) == ("RESOURCE_EXHAUSTED", True)
    wait_until(lambda: tight.get_metric("sessions") == 0)


def test_a_full_device_queue_sheds_with_resource_exhausted(tight):
    request = pb.ExecuteRequest(
        source=pb.Source(module=modules.COUNTED_LOOP.encode()),
        arguments=[pb.Value(array=pb.Array(type=pb.ArrayType(element_type=pb.U32), data=bytes(4)))],
    )
    with tight.open_channel() as channel:
        calls = [ThunkdStub(channel).Execute.future(request) for _ in range(6)]
        failures = [call.exception() for call in calls]
    shed = [failure.details() for failure in failures if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED]
    assert len(shed) >= 3
    assert all("max_queued" in details for details in shed)


def test_one_client_cannot_fill_the_queue(server, client):
    executable = client.compile(modules.make_affine(2))

    async def fill_queue():
        async with thunkd.aio.connect(server.address) as heavy_client:
            loop = await heavy_client.compile(modules.LOOP)
            (infinite_result,) = await loop.launch(1, -1)
            calls = [asyncio.create_task(loop(1, 3)) for _ in range(Settings.max_queued_requests_per_client + 10)]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            pending = executable.launch(X, X)
            infinite_result.cancel()
            return await asyncio.gather(*calls, return_exceptions=True), pending

    outcomes, (pending,) = asyncio.run(fill_queue())
    shed = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert 0 < len(shed) <= 10
    assert all(
        isinstance(error, thunkd.LimitError) and "max_queued_requests_per_client" in str(error) for error in shed
    )
    assert pending.numpy().tolist() == (3 * X).tolist()


def test_clients_are_scheduled_fairly(server, client):
    """One client queues 200 runs of 0.1 s each. The other client's runs do not wait for all of them."""
    executable = client.compile(modules.make_affine(2))
    with server.connect() as heavy_client:
        loop = heavy_client.compile(modules.LOOP)
        backlog = [loop.launch(1, -1, timeout=0.1) for _ in range(200)]
        wait_until(lambda: server.get_metric("queue_depth", queue="host:0") > 100)
        for _ in range(3):
            assert executable(X, X)[0].tolist() == (3 * X).tolist()
        assert server.get_metric("queue_depth", queue="host:0") > len(backlog) / 2


def test_the_documented_limits_are_current():
    assert limits_table.PATH.read_text() == limits_table.render_page(), "run `python -m tests.service.limits_table`"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_sessions": 0}, "max_sessions cannot be 0"),
        ({"run_timeout": float("nan")}, "run_timeout cannot be nan"),
        ({"max_sessions": "many"}, "max_sessions must be of type int"),
        ({"insecure": "false"}, "insecure must be of type bool"),
        ({"cache_size": "big"}, "not a size"),
        ({"log_level": "loud"}, "log_level must be one of"),
        ({"lisen": "x"}, "no setting 'lisen'"),
    ],
)
def test_an_invalid_setting_is_rejected(values, message):
    with pytest.raises(thunkd.InvalidArgumentError, match=message):
        Settings.from_dict(values)
