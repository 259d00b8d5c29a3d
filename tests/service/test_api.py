"""Tests the gRPC API through generated stubs only, as a client in another language would."""

import hashlib
import random
import threading

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.service import modules
from tests.service.servers import wait_until
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_proto.service_pb2_grpc import ThunkdStub

X = np.arange(4, dtype=np.float32)
AFFINE = pb.Source(module=modules.make_affine(2).encode())


def to_proto(values, element_type=pb.F32):
    return pb.Array(type=pb.ArrayType(element_type=element_type, dims=values.shape), data=values.tobytes())


def make_inline_values(*arrays):
    return [pb.Value(array=to_proto(values)) for values in arrays]


def get_rpc_error(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        response = call(*arguments, **options)
        list(response) if isinstance(response, grpc.Call) else None
    failure = caught.value
    return failure.code().name, dict(failure.trailing_metadata()).get("thunkd-error"), failure.details()


@pytest.fixture
def stub(server):
    with server.open_channel() as channel:
        yield ThunkdStub(channel)


@pytest.fixture
def session(stub):
    session = stub.OpenSession(pb.OpenSessionRequest()).session
    yield session
    stub.CloseSession(pb.CloseSessionRequest(session=session))


def put_array(stub, session, values):
    return stub.Put(iter([pb.PutRequest(session=session, array=to_proto(values))])).buffer


def fetch_array(stub, session, buffer):
    chunks = [response.array for response in stub.Fetch(pb.FetchRequest(session=session, buffer=buffer))]
    return np.frombuffer(b"".join(chunk.data for chunk in chunks), np.float32).reshape(chunks[0].type.dims)


def test_the_unary_rpcs(stub, session):
    assert [device.name for device in stub.ListDevices(pb.ListDevicesRequest()).devices] == ["host:0"]
    compiled = stub.Compile(pb.CompileRequest(session=session, source=AFFINE))
    assert [list(argument.dims) for argument in compiled.info.arguments] == [[4], [4]]
    arguments = [pb.Value(buffer=put_array(stub, session, X)), *make_inline_values(X)]
    request = pb.ExecuteRequest(session=session, executable=compiled.executable, arguments=arguments)
    assert stub.Execute(request).results[0].array == to_proto(3 * X)

    request.keep_results = True
    result_buffer = stub.Execute(request).results[0].buffer
    assert fetch_array(stub, session, result_buffer).tolist() == (3 * X).tolist()
    stub.Release(pb.ReleaseRequest(session=session, handles=[result_buffer, compiled.executable, 12345]))
    assert get_rpc_error(fetch_array, stub, session, result_buffer)[:2] == ("NOT_FOUND", "NotFoundError")
    assert get_rpc_error(stub.Execute, request)[:2] == ("NOT_FOUND", "NotFoundError")


def test_one_call_is_enough(stub):
    assert stub.Execute(pb.ExecuteRequest(source=AFFINE, arguments=make_inline_values(X, X))).results[
        0
    ].array == to_proto(3 * X)
    by_digest = pb.Source(digest=hashlib.sha256(AFFINE.module).hexdigest())
    assert stub.Execute(pb.ExecuteRequest(source=by_digest, arguments=make_inline_values(X, X))).results[
        0
    ].array == to_proto(3 * X)
    assert get_rpc_error(stub.Execute, pb.ExecuteRequest(source=pb.Source(digest="0" * 64)))[0] == "NOT_FOUND"


def test_large_arrays_and_modules_are_chunked(stub, session):
    values = np.arange(3_000_000, dtype=np.float32)
    first = pb.PutRequest(session=session, array=pb.Array(type=to_proto(values).type))
    rest = [pb.PutRequest(array=pb.Array(data=piece.tobytes())) for piece in np.array_split(values, 5)]
    assert np.array_equal(fetch_array(stub, session, stub.Put(iter([first, *rest])).buffer), values)

    module = modules.make_fill(2_000_000).encode()
    chunk_requests = [
        pb.CompileRequest(session=session, source=pb.Source(module=piece)) for piece in (module[:20], module[20:])
    ]
    request = pb.ExecuteRequest(session=session, executable=stub.CompileChunks(iter(chunk_requests)).executable)
    assert "keep_results" in get_rpc_error(stub.Execute, request)[2]


def test_the_server_checks_arguments_itself(server, stub, session):
    executable = stub.Compile(pb.CompileRequest(session=session, source=AFFINE)).executable
    short = pb.Value(array=pb.Array(type=to_proto(X).type, data=b"1234"))
    for arguments, message in [
        (make_inline_values(X), "takes 2 arguments"),
        (make_inline_values(X, X[:2]), "argument 1 must be f32[4], not f32[2]"),
        (
            [*make_inline_values(X), pb.Value(buffer=put_array(stub, session, X[:2]))],
            "argument 1 must be f32[4], not f32[2]",
        ),
        ([short, short], "16 bytes, not 4"),
        ([pb.Value(), pb.Value()], "unknown element type"),
    ]:
        request = pb.ExecuteRequest(session=session, executable=executable, arguments=arguments)
        code, kind, details = get_rpc_error(stub.Execute, request)
        assert (code, kind) == ("INVALID_ARGUMENT", "InvalidArgumentError")
        assert message in details


@pytest.mark.parametrize(("dims", "size"), [([4], 15), ([4], 17), ([-4], 0), ([1] * 100, 4)])
def test_a_put_must_match_its_declared_size(stub, session, dims, size):
    wrong = pb.Array(type=pb.ArrayType(element_type=pb.F32, dims=dims), data=bytes(size))
    assert get_rpc_error(stub.Put, iter([pb.PutRequest(session=session, array=wrong)]))[0] == "INVALID_ARGUMENT"


def test_handles_belong_to_their_session(stub, session):
    buffer = put_array(stub, session, X)
    executable = stub.Compile(pb.CompileRequest(session=session, source=AFFINE)).executable
    other = stub.OpenSession(pb.OpenSessionRequest()).session
    assert get_rpc_error(fetch_array, stub, other, buffer)[0] == "NOT_FOUND"
    assert get_rpc_error(stub.Execute, pb.ExecuteRequest(session=other, executable=executable))[0] == "NOT_FOUND"
    stub.Release(pb.ReleaseRequest(session=other, handles=[buffer]))
    stub.CloseSession(pb.CloseSessionRequest(session=other))
    assert get_rpc_error(fetch_array, stub, other, buffer)[0] == "NOT_FOUND"
    assert fetch_array(stub, session, buffer).tolist() == X.tolist()


def test_a_calls_deadline_stops_its_run(stub, session):
    loop = stub.Compile(pb.CompileRequest(session=session, source=pb.Source(module=modules.LOOP.encode()))).executable

    def request(steps):
        arguments = [pb.Value(array=to_proto(np.uint32(1), pb.U32)), pb.Value(array=to_proto(np.int64(steps), pb.S64))]
        return pb.ExecuteRequest(session=session, executable=loop, arguments=arguments)

    assert get_rpc_error(stub.Execute, request(-1), timeout=0.2)[0] == "DEADLINE_EXCEEDED"
    (result,) = stub.Execute(request(3), timeout=60).results
    assert result.array.data == np.uint32(modules.get_loop_result(1, 3)).tobytes()


def run_session_stream(stub, *requests):
    return list(stub.Session(iter([pb.SessionRequest(open=pb.OpenSessionRequest()), *requests])))[1:]


def test_a_stream_responds_to_all_commands_before_half_close(stub):
    commands = [
        pb.Command(id=1, put=pb.PutCommand(buffer=5, array=to_proto(X))),
        pb.Command(id=2, reply=True, fetch=5),
        pb.Command(id=3, reply=True, put=pb.PutCommand(buffer=5, array=to_proto(X))),
        pb.Command(id=4, reply=True, release=[5], wait=5),
    ]
    fetched, reused, released = run_session_stream(stub, pb.SessionRequest(commands=commands))
    assert (fetched.id, fetched.chunk) == (2, X.tobytes())
    assert "must be unused" in reused.error.message
    assert released.error.kind == "NotFoundError"


def test_a_buffer_that_is_not_full_cannot_be_read(stub, client):
    client.put(np.full(1000, 42, np.float32)).release()
    unfilled = pb.Array(type=pb.ArrayType(element_type=pb.F32, dims=[1000]), data=b"1234")
    commands = [pb.Command(id=1, put=pb.PutCommand(buffer=1, array=unfilled)), pb.Command(id=2, reply=True, fetch=1)]
    (response,) = run_session_stream(stub, pb.SessionRequest(commands=commands))
    assert not response.chunk
    assert "only 4 came" in response.error.message


def test_a_client_that_does_not_read_blocks_no_other_client(server, stub, client):
    large_array, done = to_proto(np.zeros(1 << 19, np.float32)), threading.Event()

    def requests():
        yield pb.SessionRequest(open=pb.OpenSessionRequest())
        fetches = [pb.Command(id=command_id, reply=True, fetch=1) for command_id in range(2, 200)]
        yield pb.SessionRequest(commands=[pb.Command(id=1, put=pb.PutCommand(buffer=1, array=large_array)), *fetches])
        done.wait()

    stalled = stub.Session(requests())
    wait_until(lambda: server.get_metric("queue_depth", queue="host:0"))
    assert client.compile(modules.make_affine(2))(X, X, timeout=60)[0].tolist() == (3 * X).tolist()
    assert server.get_metric("queue_depth", queue="host:0")
    stalled.cancel()
    done.set()
    wait_until(lambda: not server.get_metric("queue_depth", queue="host:0"))


def test_corrupt_messages_affect_no_other_session(server, client):
    buffer, restarts = client.put(X), server.get_metric("worker_restarts_total")
    launch = pb.LaunchCommand(executable=1, arguments=[2, 0], arrays=[to_proto(X)], first_result=3, timeout=1)
    commands = [
        pb.Command(id=2, put=pb.PutCommand(buffer=2, array=to_proto(X))),
        pb.Command(id=3, launch=launch),
        pb.Command(id=4, reply=True, fetch=3, release=[2]),
        pb.Command(id=5, reply=True, write=2),
    ]
    valid_message = pb.SessionRequest(chunk=b"1234", commands=commands, cancel=[9]).SerializeToString()
    open_message, rng = pb.SessionRequest(open=pb.OpenSessionRequest()).SerializeToString(), random.Random(0)
    with server.open_channel() as channel:
        stream = channel.stream_stream(f"/{wire.SERVICE_NAME}/Session")
        for _ in range(150):
            corrupt = bytearray(valid_message)
            corrupt[rng.randrange(len(valid_message))] = rng.randrange(256)
            try:
                responses = [
                    pb.SessionResponse.FromString(data) for data in stream(iter([open_message, bytes(corrupt)]))
                ]
                assert "InternalError" not in [response.error.kind for response in responses]
            except grpc.RpcError as failure:
                assert failure.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert get_rpc_error(channel.unary_unary(f"/{wire.SERVICE_NAME}/Execute"), b"\xff")[0] == "INVALID_ARGUMENT"
    assert buffer.numpy().tolist() == X.tolist()
    assert server.get_metric("worker_restarts_total") == restarts


def test_a_chunk_is_found_in_any_order_of_fields():
    rest, chunk = pb.SessionResponse(id=3), bytes(range(200))
    last = rest.SerializeToString() + pb.SessionResponse(chunk=chunk).SerializeToString()
    for data in (wire.serialize_with_chunk(chunk, rest), last):
        assert pb.SessionResponse.FromString(data).chunk == chunk
        parsed_chunk, message = wire.parse_with_chunk(data, pb.SessionResponse)
        assert (parsed_chunk, message.id) == (chunk, 3)


def test_health_and_reflection(server):
    assert server.is_healthy()
    assert server.is_ready()
    assert (server.get("/livez")[0], server.get("/other")[0]) == (200, 404)
    with server.open_channel() as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert wire.SERVICE_NAME in database.get_services()
        assert database.FindFileContainingSymbol(wire.SERVICE_NAME).package == "thunkd.v1"
