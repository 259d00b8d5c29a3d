"""Ed25519 keys in PEM files, as `openssl genpkey -algorithm ed25519` and `openssl pkey -pubout` write them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from thunkd.errors import InvalidArgumentError


def read_private_key(path: Path) -> Ed25519PrivateKey:
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    raise InvalidArgumentError(
        f"{path} is not an unencrypted Ed25519 private key in PEM form; "
        "make one with `openssl genpkey -algorithm ed25519 -out private.pem`"
    )


def read_public_key(path: Path) -> Ed25519PublicKey:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(path.read_bytes())
        if isinstance(key, Ed25519PublicKey):
            return key
    raise InvalidArgumentError(
        f"{path} is not an Ed25519 public key in PEM form; "
        "make one with `openssl pkey -in private.pem -pubout -out public.pem`"
    )


def is_signed_by_any(keys: Sequence[Ed25519PublicKey], signature: bytes, message: bytes) -> bool:
    for key in keys:
        with contextlib.suppress(InvalidSignature):
            key.verify(signature, message)
            return True
    return False
