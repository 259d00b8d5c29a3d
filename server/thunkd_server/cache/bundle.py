"""Bundles: prebuilt executables in one file. Format 1 is an uncompressed zip archive of

    format          "thunkd bundle 1"
    index.json      an entry for each module, target and setting of `deterministic`
    signature       optional: Ed25519, over the two members above
    blobs/SHA256    executables with their kernels taken out, and each distinct kernel

The index names blobs by digest, so the signature covers them too. It finds an entry by the module's fingerprint, by
the digest of its file or by name, none of which depends on the compiler's version.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from thunkd.errors import CorruptExecutableError, InvalidArgumentError
from thunkd_server.cache.atomic_write import replace_atomically
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.keys import get_compiler_version
from thunkd_server.cache.signing import is_signed_by_any
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.serialization import (
    deserialize_code,
    deserialize_executable,
    serialize_code,
    serialize_executable,
)
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.runtime.shared_memory import create_memfd

FORMAT_VERSION = 1
_FORMAT_HEADER = b"thunkd bundle %d\n" % FORMAT_VERSION


@dataclass(frozen=True)
class IndexEntry:
    """An entry of index.json."""

    fingerprint: str
    target: Target
    deterministic: bool  # the one option that changes results
    names: tuple[str, ...]
    digests: tuple[str, ...]  # of the files that the module was read from
    executable: str  # the digest of a blob, as is each kernel
    kernels: tuple[str, ...]

    @property
    def options(self) -> CompileOptions:
        return CompileOptions(deterministic=self.deterministic)

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.executable, *self.kernels)

    @property
    def key(self) -> str:
        """Equal keys mean equal executables."""
        return _compute_digest("".join(self.blobs).encode())


@dataclass(frozen=True)
class BundleEntry(IndexEntry):
    """An index entry of an open bundle, from which its executable can be read."""

    bundle: "Bundle" = field(compare=False, repr=False)

    def load_executable(self) -> Executable:
        kernels = [deserialize_code(self.bundle.read_blob(digest)) for digest in self.kernels]
        executable = deserialize_executable(
            self.bundle.read_blob(self.executable), {code.name: code for code in kernels}
        )
        if executable.target != self.target:
            raise self.bundle.create_corruption_error("its index does not match an executable")
        return executable

    def read_serialized(self) -> bytes:
        """The serialized executable."""
        return serialize_executable(self.load_executable())


class Bundle:
    """An open bundle. With public keys, it must be signed by one of them. Any thread may read it.

    With `takes_snapshot` it reads a private copy, so that overwriting the file in place does not disturb it.
    """

    def __init__(self, path: Path, public_keys: Sequence[Ed25519PublicKey] = (), takes_snapshot: bool = False) -> None:
        self.path = path
        self._file = _take_snapshot(path) if takes_snapshot else path.open("rb")
        try:
            self._read_index(public_keys)
        except BaseException:
            self.close()
            raise

    def read_blob(self, digest: str) -> bytes:
        data = self._read_member(f"blobs/{digest}")
        if _compute_digest(data) != digest:
            raise self.create_corruption_error(f"blob {digest[:12]} does not match its digest")
        return data

    def get_blob_size(self, digest: str) -> int:
        try:
            return self._archive.getinfo(f"blobs/{digest}").file_size
        except KeyError:
            raise self.create_corruption_error(f"blob {digest[:12]} is missing") from None

    def create_corruption_error(self, reason: str) -> CorruptExecutableError:
        return CorruptExecutableError(f"the bundle {self.path} is damaged: {reason}")

    def close(self) -> None:
        self._file.close()

    def _read_index(self, public_keys: Sequence[Ed25519PublicKey]) -> None:
        try:
            self._archive = zipfile.ZipFile(self._file)
            self._archive.getinfo("format")
        except (zipfile.BadZipFile, KeyError, NotImplementedError, OSError, ValueError):
            raise CorruptExecutableError(f"{self.path} is not a thunkd bundle, or has been cut short") from None
        self._check_format()
        index = self._read_member("index.json")
        self.is_signed = "signature" in self._archive.namelist()
        if public_keys and not self.is_signed:
            raise InvalidArgumentError(f"the bundle {self.path} is not signed, and only signed bundles are accepted")
        if public_keys and not is_signed_by_any(public_keys, self._read_member("signature"), _FORMAT_HEADER + index):
            raise InvalidArgumentError(f"the bundle {self.path} was signed with another key, or altered since")
        try:
            document = json.loads(index)
            self.built_by = str(document["built_by"])
            self.entries = [self._parse_entry(fields) for fields in document["entries"]]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self.create_corruption_error(f"its index cannot be read ({error!r})") from None

    def _check_format(self) -> None:
        match = re.fullmatch(rb"thunkd bundle (\d{1,9})\n", self._read_member("format"))
        if match is None:
            raise self.create_corruption_error("it does not state its format")
        if int(match[1]) != FORMAT_VERSION:
            raise CorruptExecutableError(
                f"the bundle {self.path} has format version {int(match[1])}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade thunkd, or build the bundle with this release"
            )

    def _parse_entry(self, fields: dict[str, Any]) -> BundleEntry:
        target = fields["target"]
        return BundleEntry(
            fingerprint=bytes.fromhex(fields["fingerprint"]).hex(),  # it names a file in a cache
            target=Target(target["name"], str(target["triple"]), str(target["cpu"]), _to_strings(target["features"])),
            deterministic=fields["deterministic"] is True,
            names=_to_strings(fields["names"]),
            digests=_to_strings(fields["digests"]),
            executable=str(fields["executable"]),
            kernels=_to_strings(fields["kernels"]),
            bundle=self,
        )

    def _read_member(self, name: str) -> bytes:
        try:
            member = self._archive.getinfo(name)
            if member.compress_type != zipfile.ZIP_STORED:  # so no member is larger than the file
                raise self.create_corruption_error(f"{name} is compressed")
            return self._archive.read(member)
        except (zipfile.BadZipFile, KeyError, EOFError, RuntimeError, OSError, ValueError) as error:
            raise self.create_corruption_error(f"{name} cannot be read ({error})") from None


@contextlib.contextmanager
def create_bundle(path: Path) -> Iterator["BundleWriter"]:
    """Nothing is written to `path` until the writer's `write_bundle`."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as spool_directory:
        yield BundleWriter(path, Path(spool_directory))


class BundleWriter:
    """The output is reproducible, whatever the order of the entries.

    Blobs are spooled to disk, which bounds memory use.
    """

    def __init__(self, path: Path, spool_directory: Path) -> None:
        self._path = path
        self._spool_directory = spool_directory
        self.entries: dict[tuple[str, Target, bool], IndexEntry] = {}

    def add_executable(
        self,
        data: BytesLike,
        fingerprint: str,
        deterministic: bool,
        names: Iterable[str] = (),
        digests: Iterable[str] = (),
    ) -> None:
        """Adds a serialized executable. A module that is added again only gains names and digests."""
        executable = deserialize_executable(data)
        kernels = tuple(self._store_blob(serialize_code(code)) for code in executable.code)
        executable_digest = self._store_blob(serialize_executable(executable, with_code=False))
        entry = IndexEntry(fingerprint, executable.target, deterministic, (), (), executable_digest, kernels)
        identity = (fingerprint, executable.target, deterministic)
        previous = self.entries.get(identity, entry)
        self.entries[identity] = dataclasses.replace(
            min(previous, entry, key=lambda candidate: candidate.key),
            names=tuple(sorted({*previous.names, *names})),
            digests=tuple(sorted({*previous.digests, *digests})),
        )

    def write_bundle(self, signing_key: Ed25519PrivateKey | None = None) -> None:
        entries = sorted((dataclasses.asdict(entry) for entry in self.entries.values()), key=json.dumps)
        index = json.dumps({"built_by": get_compiler_version(), "entries": entries}, indent=1).encode()
        blobs = sorted({digest for entry in self.entries.values() for digest in entry.blobs})
        with replace_atomically(self._path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_create_zip_info("format"), _FORMAT_HEADER)
            archive.writestr(_create_zip_info("index.json"), index)
            if signing_key:
                archive.writestr(_create_zip_info("signature"), signing_key.sign(_FORMAT_HEADER + index))
            for digest in blobs:
                spool_path = self._spool_directory / digest
                member = _create_zip_info(f"blobs/{digest}", spool_path.stat().st_size)
                with spool_path.open("rb") as source, archive.open(member, "w") as destination:
                    shutil.copyfileobj(source, destination)

    def _store_blob(self, blob: BytesLike) -> str:
        digest = _compute_digest(blob)
        if not (self._spool_directory / digest).exists():
            (self._spool_directory / digest).write_bytes(blob)
        return digest


def _take_snapshot(path: Path) -> IO[bytes]:
    """An unlinked copy in the temporary directory, or in memory if that is full or read-only."""
    with path.open("rb") as source:
        try:
            return _copy_into(source, tempfile.TemporaryFile())
        except OSError:
            return _copy_into(source, open(create_memfd("thunkd-bundle"), "w+b"))


def _copy_into(source: IO[bytes], destination: IO[bytes]) -> IO[bytes]:
    """Closes `destination` if the copy fails."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(destination)
        source.seek(0)
        shutil.copyfileobj(source, destination)
        destination.flush()
        cleanup.pop_all()
    return destination


def _create_zip_info(name: str, size: int = 0) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)  # dated 1980, whenever it is written
    member.external_attr = 0o644 << 16
    member.file_size = size  # tells zipfile whether the member needs 64-bit sizes
    return member


def _compute_digest(data: BytesLike) -> str:
    return hashlib.sha256(data).hexdigest()


def _to_strings(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, values))
