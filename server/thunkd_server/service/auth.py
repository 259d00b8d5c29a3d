"""Client authentication: TLS, client certificates (mTLS) and bearer tokens."""

import hashlib
import ssl
from pathlib import Path

import grpc

from thunkd.channel import is_local
from thunkd.errors import InvalidArgumentError, UnauthenticatedError
from thunkd_server.service.settings import Settings

_MIN_TOKEN_CHARACTERS = 16


class Authenticator:
    """Authenticates clients.

    Rejects settings that would expose the server to the network without TLS and credentials.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise InvalidArgumentError("--tls-cert and --tls-key must be given together")
        if settings.tls_client_ca and not settings.tls_cert:
            raise InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key")
        is_secured = settings.tls_cert and (settings.tokens_file or settings.tls_client_ca)
        if not (is_local(settings.listen) or is_secured or settings.insecure):
            raise InvalidArgumentError(
                f"to listen on {settings.listen} the server needs TLS (--tls-cert, --tls-key) and credentials "
                "(--tokens-file or --tls-client-ca); where something else guards the port, say so with --insecure"
            )
        self._identities_by_digest = _read_tokens(settings.tokens_file) if settings.tokens_file else None
        self.credentials = _create_server_credentials(settings)

    def authenticate(self, context: grpc.ServicerContext) -> str:
        """Returns the client's identity: its token's name, else its certificate's subject, or "" if neither is
        required.
        """
        if self._identities_by_digest is not None:
            header = dict(context.invocation_metadata()).get("authorization", "")
            scheme, _, token = str(header).partition(" ")
            name = self._identities_by_digest.get(_hash_token(token)) if scheme.lower() == "bearer" else None
            if name is None:
                raise UnauthenticatedError(
                    "the token is not one that the server knows" if header else "a token is needed"
                )
            return name
        if self._settings.tls_client_ca:
            peer = context.auth_context()
            return next(iter(peer["x509_subject"])).decode() or _hash_token(str(peer["x509_pem_cert"]))
        return ""


def _hash_token(token: str) -> str:
    """Tokens are looked up by digest, which prevents timing attacks on the comparison."""
    return hashlib.sha256(token.encode()).hexdigest()


def _read_tokens(path: Path) -> dict[str, str]:
    identities: dict[str, str] = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        columns = line.split()
        if not columns or columns[0].startswith("#"):
            continue
        if len(columns) != 2 or len(columns[1]) < _MIN_TOKEN_CHARACTERS or not columns[1].isascii():
            raise InvalidArgumentError(
                f"{path}:{line_number}: expected NAME TOKEN, "
                f"the token of {_MIN_TOKEN_CHARACTERS} or more ASCII characters"
            )
        if identities.setdefault(_hash_token(columns[1]), columns[0]) != columns[0]:
            raise InvalidArgumentError(f"{path}:{line_number}: this token already has another name")
    if not identities:
        raise InvalidArgumentError(f"{path} holds no token")
    return identities


def _create_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    key_cert_pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    client_ca = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    try:  # validate here, since gRPC would only report a bind failure
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ssl_context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            ssl_context.load_verify_locations(settings.tls_client_ca)
    except ssl.SSLError as error:
        raise InvalidArgumentError(
            f"the TLS certificates and key are not matching, unencrypted PEM: {error}"
        ) from error
    return grpc.ssl_server_credentials([key_cert_pair], client_ca, require_client_auth=client_ca is not None)
