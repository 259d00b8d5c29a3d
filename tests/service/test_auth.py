import contextlib
import datetime
import hashlib
import ipaddress
import subprocess

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import thunkd
from tests.service import modules
from tests.service.servers import SERVE_COMMAND, Server
from thunkd_proto import service_pb2 as pb
from thunkd_proto.service_pb2_grpc import ThunkdStub
from thunkd_server.service.auth import Authenticator
from thunkd_server.service.settings import Settings

X = np.arange(4, dtype=np.float32)
ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdef"


def write_certificate(directory, name):
    """A self-signed certificate for loopback, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    paths, pem = (directory / f"{name}.crt", directory / f"{name}.key"), serialization.Encoding.PEM
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("credentials")
    (directory / "tokens").write_text(f"# the team\nalice {ALICE}\n\nbob {BOB}\n")
    certificate, key = write_certificate(directory, "server")
    return {"tls_cert": certificate, "tls_key": key, "tokens_file": directory / "tokens"}


def to_flags(settings):
    return [item for name, value in settings.items() for item in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture(scope="module")
def guarded(files, tmp_path_factory):
    limits = {"max_memory_per_client": "1MiB", "compile_processes": 1}
    with Server(tmp_path_factory.mktemp("guarded"), *to_flags(files | limits)) as server:
        yield server


def test_the_default_address_is_loopback():
    assert Settings().listen.startswith("127.0.0.1:")


@pytest.mark.parametrize("listen", ["0.0.0.0:7070", "[::]:7070", "gpu.example:7070", ":7070"])
def test_another_address_needs_tls_and_credentials(files, listen):
    """Only the Authenticator is constructed: no socket is opened."""
    for names in ([], ["tokens_file"], ["tls_cert", "tls_key"]):
        with pytest.raises(thunkd.InvalidArgumentError, match="--insecure"):
            Authenticator(Settings(listen=listen, **{name: files[name] for name in names}))
    assert Authenticator(Settings(listen=listen, **files)).credentials
    assert not Authenticator(Settings(listen=listen, insecure=True)).credentials


def test_serve_rejects_a_certificate_without_a_key(files):
    command = [*SERVE_COMMAND, "--listen", "127.0.0.1:0", "--tls-cert", files["tls_cert"]]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "--tls-key" in process.stderr, "Traceback" in process.stderr) == (2, True, False)


@pytest.mark.parametrize("text", ["", "alice\n", "alice short\n", f"alice {ALICE}\nbob {ALICE}\n"])
def test_an_invalid_tokens_file_is_rejected(tmp_path, text):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(thunkd.InvalidArgumentError, match="tokens"):
        Authenticator(Settings(tokens_file=tmp_path / "tokens"))


def test_a_token_is_needed_and_never_logged(guarded, files):
    with guarded.connect(ca=files["tls_cert"], token=ALICE) as client:
        assert client.compile(modules.make_affine(2))(X, X)[0].tolist() == (3 * X).tolist()
    for token in (None, ALICE + "x"):
        with guarded.connect(ca=files["tls_cert"], token=token) as client:
            for action in (client.devices, lambda: client.put(X)):
                with pytest.raises(thunkd.UnauthenticatedError):
                    action()
    with guarded.connect(token=ALICE, tls=False) as client, pytest.raises(thunkd.UnavailableError):
        client.devices()
    assert ALICE not in guarded.log_path.read_text()


def test_one_identity_is_one_client(guarded, files):
    over_half_quota = np.zeros(600_000, np.uint8)
    with contextlib.ExitStack() as stack:
        first, second, bob = (
            stack.enter_context(guarded.connect(ca=files["tls_cert"], token=token)) for token in (ALICE, ALICE, BOB)
        )
        buffers = [first.put(over_half_quota), bob.put(over_half_quota)]
        with pytest.raises(thunkd.LimitError, match="max_memory_per_client"):
            second.put(over_half_quota)
        assert all(buffer.wait() for buffer in buffers)


def test_neither_a_session_nor_a_digest_serves_another_identity(guarded, files):
    module = modules.make_affine(modules.get_unique_scale()).encode()
    by_digest = pb.Source(digest=hashlib.sha256(module).hexdigest())
    credentials = grpc.ssl_channel_credentials(files["tls_cert"].read_bytes())
    with grpc.secure_channel(guarded.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = ThunkdStub(channel)
        alice, bob = ({"metadata": [("authorization", f"Bearer {token}")]} for token in (ALICE, BOB))
        alice_session, bob_session = (
            stub.OpenSession(pb.OpenSessionRequest(), **call_options).session for call_options in (alice, bob)
        )
        stub.Compile(pb.CompileRequest(session=alice_session, source=pb.Source(module=module)), **alice)
        assert stub.Compile(pb.CompileRequest(session=alice_session, source=by_digest), **alice).info.cache == "memory"
        for session in (alice_session, bob_session):
            with pytest.raises(grpc.RpcError) as caught:
                stub.Compile(pb.CompileRequest(session=session, source=by_digest), **bob)
            assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_client_certificates(files, tmp_path):
    trusted, untrusted = write_certificate(tmp_path, "member"), write_certificate(tmp_path, "stranger")
    settings = {"tls_cert": files["tls_cert"], "tls_key": files["tls_key"], "tls_client_ca": trusted[0]}
    with Server(tmp_path, *to_flags(settings), "--no-compile", "--log-level", "debug") as server:
        with server.connect(ca=files["tls_cert"], certificate=trusted[0], key=trusted[1]) as client:
            assert client.put(X).numpy().tolist() == X.tolist()
        assert server.get_log_events("request answered")[0]["client"] == "CN=member"
        for certificate, key in (untrusted, (None, None)):
            client = server.connect(ca=files["tls_cert"], certificate=certificate, key=key)
            with client, pytest.raises(thunkd.UnavailableError):
                client.put(X)
