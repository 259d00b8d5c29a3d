"""Building a group of modules into a bundle, skipping what is already built."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from thunkd.errors import CorruptExecutableError, Error, InvalidArgumentError
from thunkd.stablehlo import to_hlo
from thunkd_server.cache.bundle import Bundle, BundleEntry, BundleWriter
from thunkd_server.cache.compilation_cache import CompilationCache, CompileRequest
from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.keys import compute_module_digest, get_compiler_version
from thunkd_server.executable.serialization import read_summary
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.tools.prebuild.job import BuildExecutor, BuildJob
from thunkd_server.tools.prebuild.sources import SourceFile

BuildStatus = Literal["compiled", "reused", "failed"]
PreviousEntries = dict[tuple[str, Target, CompileOptions], BundleEntry]
"""The entries of the bundle that is being replaced, by the digest of their module."""


@dataclass(frozen=True)
class BuildResult:
    source: SourceFile
    target: Target
    status: BuildStatus
    error: str = ""


@contextlib.contextmanager
def open_previous_entries(path: Path, signing_key: Ed25519PrivateKey | None) -> Iterator[PreviousEntries]:
    """Yields the entries that this compiler version already built into `path`.

    With `signing_key`, the bundle must already be signed by it.
    """
    try:
        bundle = Bundle(path, [signing_key.public_key()] if signing_key else [])
    except (Error, OSError):
        yield {}
        return
    with contextlib.closing(bundle):
        current_entries = bundle.entries if bundle.built_by == get_compiler_version() else []
        yield {(digest, entry.target, entry.options): entry for entry in current_entries for digest in entry.digests}


class BundleBuilder:
    def __init__(
        self, writer: BundleWriter, executor: BuildExecutor, cache: CompilationCache, previous_entries: PreviousEntries
    ) -> None:
        self._writer = writer
        self._executor = executor
        self._cache = cache
        self._previous_entries = previous_entries
        self._lock = threading.Lock()
        self._modules_by_name: dict[str, tuple[str, Path]] = {}

    def build_modules(
        self,
        sources: Sequence[SourceFile],
        requests: Sequence[CompileRequest],
        on_result: Callable[[BuildResult], None],
    ) -> list[BuildResult]:
        """Returns one result for each source and request, in that order. A failure does not stop the others."""
        thread_pool = ThreadPoolExecutor(self._executor.concurrency)
        tasks = [(request, self._cache.create_task(request)) for request in requests]
        try:
            futures = [thread_pool.submit(self._try_build, source, *pair) for source in sources for pair in tasks]
            for future in as_completed(futures):
                on_result(future.result())
        finally:
            thread_pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def _try_build(self, source: SourceFile, request: CompileRequest, task: CompileTask) -> BuildResult:
        try:
            return BuildResult(source, task.target, self._add_module(source, request, task))
        except (Error, OSError) as error:
            return BuildResult(source, task.target, "failed", str(error))

    def _add_module(self, source: SourceFile, request: CompileRequest, task: CompileTask) -> BuildStatus:
        module = to_hlo(source.path.read_bytes())
        digest = compute_module_digest(module)
        if reused := self._find_existing(digest, request, task):
            fingerprint, data = reused
        else:
            compiled = self._cache.compile_and_store(
                request, lambda task: self._executor.build_module(BuildJob(module, task)), task
            )
            fingerprint, data = compiled.fingerprint, compiled.data
            self._cache.cache.put_alias(digest, fingerprint)
        with self._lock:
            self._register_names(source, fingerprint)
            self._writer.add_executable(data, fingerprint, task.options.deterministic, source.names, [digest])
        return "reused" if reused else "compiled"

    def _find_existing(self, digest: str, request: CompileRequest, task: CompileTask) -> tuple[str, BytesLike] | None:
        """Returns the fingerprint and serialized executable from the cache or the previous bundle, or None."""
        fingerprint = self._cache.cache.get_alias(digest)
        if fingerprint and (cached := self._cache.find_executable(fingerprint, request)):
            return fingerprint, cached.data
        # A bundle does not record which autotune results it used, so it is reused only if there are none.
        entry = self._previous_entries.get(
            (digest, task.target, dataclasses.replace(task.options, disabled_families=()))
        )
        if entry and request.autotune and not task.known_results:
            with contextlib.suppress(CorruptExecutableError):
                data = entry.read_serialized()
                if set(task.options.disabled_families).isdisjoint(read_summary(data).kernel_families):
                    return entry.fingerprint, data
        return None

    def _register_names(self, source: SourceFile, fingerprint: str) -> None:
        for name in source.names:
            existing_fingerprint, existing_path = self._modules_by_name.setdefault(name, (fingerprint, source.path))
            if existing_fingerprint != fingerprint:
                raise InvalidArgumentError(f"{existing_path} is a different module, and has the same name {name!r}")
