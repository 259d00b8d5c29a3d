"""A client that stalls, never reads, idles or drops its work costs the others nothing."""

import contextlib
import hashlib
import queue
import re
import socket
import struct
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.raw_stream import RawStream
from tests.service.servers import Server, wait_until
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_proto.service_pb2_grpc import ThunkdStub
from thunkd_server.service import digests, read_ahead
from thunkd_server.service.settings import Settings

X = np.arange(4, dtype=np.float32)
SHORT_TIMEOUT = 30  # far below run_timeout and compile_timeout
LOOP_ARGUMENTS = [
    pb.Array(type=pb.ArrayType(element_type=pb.U32), data=struct.pack("I", 1)),
    pb.Array(type=pb.ArrayType(element_type=pb.S64), data=struct.pack("q", -1)),
]


def open_connection(server):
    """Channels with default options share one TCP connection."""
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


def build_secret_sources():
    module = f"HloModule m\nENTRY e {{ ROOT c = s32[] constant({modules.get_unique_scale()}) }}".encode()
    return pb.Source(module=module), pb.Source(digest=hashlib.sha256(module).hexdigest())


def get_status_name(call, request, **options):
    return call.future(request, **options).code().name


def read_shared_mebibytes(pid):
    return int(re.search(r"RssShmem:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def test_a_digest_works_only_in_the_session_that_sent_the_module(server):
    by_module, by_digest = build_secret_sources()
    with open_connection(server) as channel:
        stub = ThunkdStub(channel)
        first, second = (stub.OpenSession(pb.OpenSessionRequest()).session for _ in range(2))
        assert stub.Compile(pb.CompileRequest(session=first, source=by_module)).info.cache == "miss"
        assert stub.Compile(pb.CompileRequest(session=first, source=by_digest)).info.cache == "memory"
        assert get_status_name(stub.Compile, pb.CompileRequest(session=second, source=by_digest)) == "NOT_FOUND"
        assert get_status_name(stub.Execute, pb.ExecuteRequest(source=by_digest)) == "NOT_FOUND"
        with RawStream(channel) as stream:
            stream.send(compile=pb.CompileCommand(id=1, executable=1, source=by_digest))
            assert stream.receive().error.kind == "NotFoundError"
        for session in (first, second):
            stub.CloseSession(pb.CloseSessionRequest(session=session))
    with server.connect() as owner:
        assert owner.compile(by_module.module).stats.cache == "memory"


def test_a_digest_with_no_session_works_only_on_its_own_direct_connection(server):
    by_module, by_digest = (pb.ExecuteRequest(source=source) for source in build_secret_sources())
    with open_connection(server) as first_channel, open_connection(server) as second_channel:
        first, second = ThunkdStub(first_channel), ThunkdStub(second_channel)
        assert first.Execute(by_module) == first.Execute(by_digest)
        assert get_status_name(second.Execute, by_digest) == "NOT_FOUND"
        assert get_status_name(first.Execute, by_digest, metadata=[("x-forwarded-for", "127.0.0.1")]) == "NOT_FOUND"


def test_a_connection_that_reuses_a_port_inherits_no_digest():
    class Context:
        def peer(self):
            return f"ipv4:127.0.0.1:{client_port}"

        def invocation_metadata(self):
            return ()

        def is_active(self):
            return True

    connections, client_port = digests.ConnectionDigests(), 0
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_port = listener.getsockname()[1]
        for _ in range(2):
            with socket.create_connection(listener.getsockname(), source_address=("127.0.0.1", client_port)) as peer:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # no TIME_WAIT
                client_port, (accepted, _) = peer.getsockname()[1], listener.accept()
                assert "digest" not in connections.find_digests(Context(), server_port)
                connections.find_digests(Context(), server_port).add("digest")
                assert "digest" in connections.find_digests(Context(), server_port)
            accepted.close()


def test_partial_uploads_take_no_shared_compile_slot(server, client):
    per_client = Settings.max_queued_compiles_per_client
    with server.open_channel() as channel, contextlib.ExitStack() as cleanup:
        streams = [cleanup.enter_context(RawStream(channel)) for _ in range(Settings.max_queued_compiles // per_client)]
        for stream in streams:
            stream.start_partial_uploads(per_client + 1)
            assert "max_queued_compiles_per_client" in stream.receive().error.message
        assert client.compile(modules.make_affine(2))(X, X)[0].tolist() == (3 * X).tolist()


def test_a_partial_upload_times_out(server):
    with server.open_channel() as channel, RawStream(channel) as stream:
        stream.start_partial_uploads(1, timeout=0.1)
        assert stream.receive().error.kind == "DeadlineExceededError"
        assert stream.compile_module(modules.make_affine(2), handle=2).HasField("compiled")


def test_stalled_request_streams_time_out(tmp_path):
    flags = ["--compile-timeout", "0.3", "--session-idle-timeout", "1", "--no-compile"]
    with Server(tmp_path, *flags) as server, server.open_channel() as channel, RawStream(channel) as stream:
        stub, messages = ThunkdStub(channel), queue.SimpleQueue()

        def stall_after(*requests):
            yield from requests
            messages.get()

        first, second = (stub.OpenSession(pb.OpenSessionRequest()).session for _ in range(2))
        array = pb.Array(type=pb.ArrayType(element_type=pb.U8, dims=[8]), data=b"half")
        stream.start_partial_uploads(1)
        calls = [
            stub.CompileChunks.future(stall_after(pb.CompileRequest(session=first, source=pb.Source(module=b"Hlo")))),
            stub.Put.future(stall_after(pb.PutRequest(session=second, array=array))),
            stub.Session(stall_after()),
        ]
        assert [call.code().name for call in calls] == ["DEADLINE_EXCEEDED"] * 3
        assert "compile_timeout" in stream.receive().error.message
        for _ in calls:
            messages.put(None)


def test_a_stream_that_never_reads_is_slowed_and_leaves_the_device_queue(server, client):
    """Four such streams would otherwise fill max_queued_requests."""
    executable, message_count = client.compile(modules.make_affine(2)), 12
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # so that gRPC buffers little
    initial_count = server.get_metric("requests_total", rpc="Execute")
    with grpc.insecure_channel(server.address, options) as channel, contextlib.ExitStack() as cleanup:
        stream_count = Settings.max_queued_requests // Settings.max_queued_requests_per_client
        streams = [cleanup.enter_context(RawStream(channel)) for _ in range(stream_count)]
        for stream in streams:
            stream.send_invalid_calls(message_count)
        wait_until(lambda: server.get_metric("requests_total", rpc="Execute") - initial_count >= 4096 * len(streams))
        time.sleep(1.5)

        def is_served():
            try:
                return executable(X, X)[0].tolist() == (3 * X).tolist()
            except thunkd.LimitError:
                return False

        wait_until(is_served, SHORT_TIMEOUT)
        assert (
            server.get_metric("requests_total", rpc="Execute") - initial_count < 4096 * message_count * len(streams) / 2
        )
        response_ids = {streams[0].receive().id for _ in range(2 * 4096)}  # reading lets it continue
        assert len(response_ids) == 2 * 4096


def test_idle_sessions_return_their_shared_memory(server):
    array, clients = np.arange(3 << 20, dtype=np.int32), [server.connect() for _ in range(4)]
    for _ in range(2):  # the second round uses rings whose pages were returned
        for client in clients:
            np.testing.assert_array_equal(client.put(array).numpy(), array)
        assert read_shared_mebibytes(server.pid) >= 4
        wait_until(
            lambda: read_shared_mebibytes(server.pid) + read_shared_mebibytes(server.get_worker_pid()) < 4,
            SHORT_TIMEOUT,
        )
    for client in clients:
        client.close()


def test_cancel_overtakes_a_queued_upload(client):
    loop, identity = client.compile(modules.LOOP), client.compile(modules.make_identity("f32[4194304]"))
    array = np.arange(1 << 22, dtype=np.float32)
    (endless,) = loop.launch(1, -1, timeout=SHORT_TIMEOUT)
    (copied,) = identity.launch(array)
    endless.cancel()
    with pytest.raises(thunkd.CancelledError):
        endless.wait()
    np.testing.assert_array_equal(copied.numpy(), array)


def test_the_cancel_method_overtakes_any_backlog(server):
    chunk_count = read_ahead.MAX_BYTES_PER_SESSION // wire.CHUNK_BYTES + 16
    with server.open_channel() as channel, RawStream(channel) as stream:
        stream.compile_module(modules.LOOP, handle=1)
        launch = pb.LaunchCommand(executable=1, arguments=[0, 0], arrays=LOOP_ARGUMENTS, timeout=SHORT_TIMEOUT)
        stream.send(commands=[pb.Command(id=2, reply=True, launch=launch)])
        for _ in range(chunk_count):
            stream.send(chunk=bytes(wire.CHUNK_BYTES), commands=[pb.Command(write=9)])
        cancel = ThunkdStub(channel).Cancel
        assert get_status_name(cancel, pb.CancelRequest(cancel_key="unknown", commands=[2])) == "NOT_FOUND"
        cancel(pb.CancelRequest(cancel_key=stream.opened.cancel_key, commands=[2]))
        assert stream.receive().error.kind == "CancelledError"


def test_launches_whose_results_are_dropped_stop(client):
    loop, identity = client.compile(modules.LOOP), client.compile(modules.make_identity("u32[]"))
    (kept,) = identity.launch(7)
    (state,) = loop.launch(1, -1)
    for _ in range(50):
        (state,) = loop.launch(state, -1)
    del state
    assert kept.numpy(timeout=SHORT_TIMEOUT) == 7


def test_a_dropped_result_that_a_later_launch_needs_is_computed(client):
    loop, identity = client.compile(modules.LOOP), client.compile(modules.make_identity("u32[]"))
    (needed,) = identity.launch(loop.launch(1, -1, timeout=2)[0])
    with pytest.raises(thunkd.DeadlineExceededError):  # not CancelledError
        needed.wait()
