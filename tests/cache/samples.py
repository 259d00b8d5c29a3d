"""Executables and keys for tests that need no compiler."""

import hashlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from thunkd_proto.dtypes import DType
from thunkd_server.cache.bundle import create_bundle
from thunkd_server.cache.keys import compute_cache_key
from thunkd_server.executable.executable import Allocation, EntryBuffer, Executable, KernelBinary
from thunkd_server.executable.serialization import serialize_executable
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.executable.thunks import ArrayType, BufferSlice, KernelThunk, SequenceThunk

SM_90 = Target("sm_90")
DEFAULT_OPTIONS = CompileOptions()


def make_digest(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def make_key(name):
    return compute_cache_key(make_digest(name), SM_90, DEFAULT_OPTIONS)


def make_executable(*kernels, target=SM_90):
    """Returns a serialized executable that launches `kernels`. Each kernel's binary is its name, repeated."""
    launches = tuple(KernelThunk(name, (), (BufferSlice(0, 0, 4),), 1, 1) for name in kernels)
    code = tuple(KernelBinary(name, f"<{name}>".encode() * 100, ptx=f"// {name}") for name in kernels)
    result = EntryBuffer(ArrayType(DType.F32, ()), 0)
    return serialize_executable(
        Executable(target, (), (result,), (Allocation("output", 4),), SequenceThunk(launches), code)
    )


def write_bundle(path, modules, signing_key=None):
    """`modules` holds (name, serialized executable) pairs."""
    with create_bundle(path) as writer:
        for name, data in modules:
            writer.add_executable(data, make_digest(name), False, [name], [make_digest(f"file of {name}")])
        writer.write_bundle(signing_key)
    return path


def write_key_pair(directory, name="key"):
    """Returns the private key, and the paths of its private and public PEM files."""
    private = Ed25519PrivateKey.generate()
    private_path, public_path = directory / f"{name}.pem", directory / f"{name}.pub"
    pem = serialization.Encoding.PEM
    private_path.write_bytes(
        private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    public_path.write_bytes(private.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, private_path, public_path
