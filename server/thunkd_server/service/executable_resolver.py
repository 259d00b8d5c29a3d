"""Resolves a compile request to an executable: from a bundle, from the cache, or by compiling the module once."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from thunkd.arrays import ArrayType
from thunkd.errors import InvalidArgumentError, NotFoundError
from thunkd.sharding import ProgramSharding, Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_server.cache.bundle_set import BundleEntry, BundleSet
from thunkd_server.cache.compilation_cache import CachedExecutable, CompilationCache, CompileRequest
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.cache.keys import get_compiler_version
from thunkd_server.cache.tiered_cache import TieredCache
from thunkd_server.executable.custom_calls import get_call_target_name
from thunkd_server.executable.executable import EntryBuffer
from thunkd_server.executable.serialization import deserialize_executable, read_summary
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.ffi.manifest import read_manifests
from thunkd_server.service import metrics
from thunkd_server.service.admission import RequestContext, SingleFlight
from thunkd_server.service.compile_pool import CompilePool
from thunkd_server.service.digests import SentDigests
from thunkd_server.service.logs import create_log_fields
from thunkd_server.service.processes import create_shared_file
from thunkd_server.service.settings import Settings

log = logging.getLogger(__name__)


class ModuleUpload:
    """A module being uploaded.

    The server computes its digest, so a client cannot poison another module's cache entry.
    """

    def __init__(self, settings: Settings) -> None:
        self.file = create_shared_file()
        self.size = 0
        self._settings = settings
        self._hash = hashlib.sha256()

    def append_chunk(self, chunk: bytes | memoryview) -> None:
        self.size += len(chunk)
        check_module_size(self._settings, self.size)
        self._hash.update(chunk)
        self.file.write(chunk)
        self.file.flush()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def close(self) -> None:
        self.file.close()


def check_module_size(settings: Settings, size: int) -> None:
    if size > settings.max_module_bytes:
        raise settings.create_limit_error("max_module_bytes", f"the module has {size} bytes or more")


@dataclass(frozen=True)
class ResolveRequest:
    source: pb.Source
    upload: ModuleUpload | None
    target: Target
    device_profile: DeviceProfile | None  # of a local device that runs `target`
    identity: str  # of the token or certificate, if any
    client: str
    context: RequestContext
    sent_digests: SentDigests | None  # None where the identity, or being the only client, keeps digests private


@dataclass(frozen=True)
class ResolvedExecutable:
    key: str
    info: pb.ExecutableInfo
    data: bytes | memoryview | None  # None if it was preloaded on every device of its target


def _has_custom_call(data: bytes | memoryview) -> bool:
    thunks = deserialize_executable(data).thunks.walk()
    return any(
        isinstance(thunk, CustomCallThunk) and thunk.routine.startswith(get_call_target_name("")) for thunk in thunks
    )


def _create_executable_info(data: bytes | memoryview, tier: str, settings: Settings) -> pb.ExecutableInfo:
    def get_global_types(entry_buffers: Sequence[EntryBuffer], shardings: Sequence[Sharding]) -> list[pb.ArrayType]:
        shard_types = [ArrayType(buffer.type.dtype, buffer.type.dims) for buffer in entry_buffers]
        return [
            global_type.to_proto()
            for global_type in (map(Sharding.get_global_type, shardings, shard_types) if shardings else shard_types)
        ]

    summary = read_summary(data)
    program_sharding = summary.spread or ProgramSharding(1, (), ())
    return pb.ExecutableInfo(
        target=summary.target.name,
        arguments=get_global_types(summary.arguments, program_sharding.arguments),
        results=get_global_types(summary.results, program_sharding.results),
        donated=[position for position, buffer in enumerate(summary.arguments) if buffer.donated],
        launches=min(summary.stats.launches, 2**64 - 1),
        temp_bytes=summary.stats.temp_bytes,
        thunks=summary.stats.thunks,
        cache=tier,
        device_count=program_sharding.devices,
        argument_shardings=[sharding.to_proto() for sharding in program_sharding.arguments],
        result_shardings=[sharding.to_proto() for sharding in program_sharding.results],
        has_side_effect=bool(settings.custom_calls)
        and CustomCallThunk.kind in summary.stats.thunks
        and _has_custom_call(data),
    )


def _to_resolved_executable(cached: CachedExecutable, settings: Settings) -> ResolvedExecutable:
    return ResolvedExecutable(cached.key, _create_executable_info(cached.data, cached.tier, settings), cached.data)


class ExecutableResolver:
    def __init__(self, settings: Settings, pool: CompilePool) -> None:
        self._settings = settings
        self._pool = pool
        self._custom_calls = read_manifests(settings.custom_calls).to_registrations_json()
        self._cache = TieredCache(
            settings.get_cache_settings(), lambda *labels: metrics.cache_events.labels(*labels).inc()
        )
        self._compilation_cache = CompilationCache(self._cache, settings.get_autotune_settings())
        self._bundles = BundleSet((), (), ())
        self._preloaded: dict[tuple[str, Target], pb.ExecutableInfo] = {}
        self._single_flight = SingleFlight()
        metrics.cache_memory_bytes.set_function(lambda: self._cache.memory_bytes)
        get_compiler_version()

    def open_bundles(self, devices: Sequence[tuple[Target, DeviceProfile]]) -> None:
        self._bundles = BundleSet(self._settings.bundle, self._settings.bundle_key, [target for target, _ in devices])
        for target, profile in devices:
            self._bundles.check_families(target, profile)

    def read_preloads(self, target: Target) -> Iterator[tuple[str, bytes]]:
        """Yields the key and bytes of each prebuilt executable that a worker for `target` must preload."""
        for entry in self._bundles.list_entries(target):
            data = entry.read_serialized()
            self._preloaded[entry.key, target] = _create_executable_info(data, "disk", self._settings)
            yield entry.key, data

    def close(self) -> None:
        self._cache.close()

    def resolve_executable(self, request: ResolveRequest) -> ResolvedExecutable | None:
        """Returns None if `request` has only an unknown digest, so the client must upload the module."""
        options = CompileOptions(request.source.deterministic, self._settings.max_folded_bytes, self._custom_calls)
        may_measure = self._settings.autotune_budget > 0
        compile_request = CompileRequest(
            request.target, options, not request.source.disable_autotuning, request.device_profile, may_measure
        )
        if request.upload:
            with self._single_flight.lock_key((request.upload.digest, request.target, options), request.context):
                resolved = self._find_by_digest(request, compile_request, request.upload.digest)
                resolved = resolved or self._find_or_compile(request, compile_request, request.upload)
            if request.sent_digests is not None:
                request.sent_digests.add(request.upload.digest)
        elif request.source.HasField("name"):
            resolved = self._find_in_bundles(request, name=request.source.name)
            if not resolved:
                name = request.source.name
                raise NotFoundError(f"no bundle of this server has an executable {name!r} for {request.target.name}")
        elif request.source.digest:
            resolved = self._find_by_digest(request, compile_request, request.source.digest)
        else:
            raise InvalidArgumentError("a compile needs a module, a digest or a name")
        if resolved:
            tier = resolved.info.cache
            (metrics.cache_misses if tier == "miss" else metrics.cache_hits.labels(tier)).inc()
            log_fields = create_log_fields(
                request_id=request.context.request_id, client=request.client, cache=tier, key=resolved.key
            )
            log.info("compiled" if tier == "miss" else "executable found", extra=log_fields)
        return resolved

    def _find_by_digest(
        self, request: ResolveRequest, compile_request: CompileRequest, digest: str
    ) -> ResolvedExecutable | None:
        if resolved := self._find_in_bundles(request, digest=digest):
            return resolved
        if not request.upload and request.sent_digests is not None and digest not in request.sent_digests:
            return None
        fingerprint = self._cache.get_alias(_get_alias_name(request, digest))
        return self._find_by_fingerprint(request, compile_request, fingerprint) if fingerprint else None

    def _find_or_compile(
        self, request: ResolveRequest, compile_request: CompileRequest, upload: ModuleUpload
    ) -> ResolvedExecutable:
        with self._pool.lease_process(request.client, request.context) as compilation:
            fingerprint = compilation.read_module(upload.file)
            with self._single_flight.lock_key((fingerprint, request.target, compile_request.options), request.context):
                resolved = self._find_by_fingerprint(request, compile_request, fingerprint)
                if not resolved:
                    self._check_may_compile(request.target)
                    resolved = _to_resolved_executable(
                        self._compilation_cache.compile_and_store(compile_request, compilation.run_task), self._settings
                    )
        self._cache.put_alias(_get_alias_name(request, upload.digest), fingerprint)
        return resolved

    def _check_may_compile(self, target: Target) -> None:
        if self._settings.no_compile:
            metrics.cache_misses.inc()
            raise NotFoundError(
                f"no bundle or cache of this server has this module for {target.name}, and it was started with "
                f"--no-compile; add the module with `thunkd prebuild --target {target.name}`"
            )

    def _find_by_fingerprint(
        self, request: ResolveRequest, compile_request: CompileRequest, fingerprint: str
    ) -> ResolvedExecutable | None:
        if resolved := self._find_in_bundles(request, fingerprint=fingerprint):
            return resolved
        cached = self._compilation_cache.find_executable(
            fingerprint, compile_request, accepts_untuned=self._settings.no_compile
        )
        return _to_resolved_executable(cached, self._settings) if cached else None

    def _find_in_bundles(self, request: ResolveRequest, **criteria: str) -> ResolvedExecutable | None:
        # Limits such as max_folded_bytes do not affect results, so the lookup ignores them.
        entry: BundleEntry | None = self._bundles.find_entry(
            request.target, CompileOptions(request.source.deterministic), **criteria
        )
        if entry is None:
            return None
        if info := self._preloaded.get((entry.key, request.target)):
            return ResolvedExecutable(entry.key, info, None)
        data = entry.read_serialized()
        return ResolvedExecutable(entry.key, _create_executable_info(data, "disk", self._settings), data)


def _get_alias_name(request: ResolveRequest, digest: str) -> str:
    """Each identity has its own, so that knowing a digest is not enough to run another's module.

    Callers with no identity share theirs, and `ResolveRequest.sent_digests` says which of them each may use.
    """
    return f"{digest} {request.identity}" if request.identity else digest
