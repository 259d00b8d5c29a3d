"""The server's settings. Each field is a flag of `thunkd serve`, a THUNKD_* variable and a key of the TOML file."""

import dataclasses
import os
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NewType

from thunkd.errors import InvalidArgumentError, LimitError
from thunkd_server.cache.compile_task import AutotuneSettings
from thunkd_server.cache.settings import CacheSettings, parse_size
from thunkd_server.executable.target import CompileOptions
from thunkd_server.hlo.limits import DEFAULT_LIMITS, ModuleLimits

ByteSize = NewType("ByteSize", int)
"""Bytes. As text it may have a unit: 512MiB, 20GB."""

GIB = 1 << 30
LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class SettingInfo:
    group: str
    help: str
    may_be_zero: bool = False


def _describe_server(help_text: str) -> SettingInfo:
    return SettingInfo("Server", help_text, may_be_zero=True)


def _describe_access(help_text: str) -> SettingInfo:
    return SettingInfo("Access", help_text)


def _describe_cache(help_text: str) -> SettingInfo:
    return SettingInfo("Cache and bundles", help_text, may_be_zero=True)


def _describe_tuning(help_text: str) -> SettingInfo:
    return SettingInfo("Autotuning", help_text, may_be_zero=True)


def _describe_limit(help_text: str, may_be_zero: bool = False) -> SettingInfo:
    return SettingInfo("Limits", help_text, may_be_zero)


@dataclass(frozen=True)
class Settings:
    listen: Annotated[str, _describe_server("HOST:PORT, or unix:PATH. Port 0 takes any free port.")] = "127.0.0.1:7070"
    metrics_listen: Annotated[str | None, _describe_server("HOST:PORT for /metrics, /readyz and /livez.")] = None
    device: Annotated[tuple[str, ...], _describe_server("Serve only these GPUs (cuda:0), or host:0 for none.")] = ()
    host_devices: Annotated[int, SettingInfo("Server", "Devices to divide the CPU into: host:0, host:1 and so on.")] = 1
    compile_processes: Annotated[int, _describe_server("Compiles at once. 0 is half the cores, from 2 to 8.")] = 0
    drain_timeout: Annotated[float, _describe_server("Seconds that work may go on after SIGTERM.")] = 30.0
    log_level: Annotated[str, _describe_server("debug, info, warning or error.")] = "info"
    custom_calls: Annotated[
        tuple[Path, ...], _describe_server("A TOML file that lists your own handlers and kernels.")
    ] = ()

    tls_cert: Annotated[Path | None, _describe_access("The server's certificate chain, in PEM.")] = None
    tls_key: Annotated[Path | None, _describe_access("The certificate's private key, in PEM.")] = None
    tls_client_ca: Annotated[Path | None, _describe_access("Require client certificates signed by this CA.")] = None
    tokens_file: Annotated[Path | None, _describe_access("Require a token. Each line is NAME TOKEN.")] = None
    insecure: Annotated[bool, _describe_access("Allow an address other than loopback without TLS and credentials.")] = (
        False
    )

    cache_dir: Annotated[Path | None, _describe_cache("The disk cache. The default is ~/.cache/thunkd.")] = None
    cache_size: Annotated[ByteSize, _describe_cache("The size of the disk cache; 0 turns it off.")] = ByteSize(
        CacheSettings.disk_bytes
    )
    cache_memory: Annotated[ByteSize, _describe_cache("The size of the memory cache.")] = ByteSize(
        CacheSettings.memory_bytes
    )
    remote_cache: Annotated[str | None, _describe_cache("A shared cache: s3://BUCKET/PREFIX, gs://... or az://...")] = (
        None
    )
    remote_cache_secret_file: Annotated[Path | None, _describe_cache("The secret that authenticates its entries.")] = (
        None
    )
    remote_cache_timeout: Annotated[float, _describe_cache("Seconds to wait for it.")] = CacheSettings.remote_timeout
    bundle: Annotated[tuple[Path, ...], _describe_cache("Load this bundle before reporting ready.")] = ()
    bundle_key: Annotated[tuple[Path, ...], _describe_cache("Take only bundles signed for this public key (PEM).")] = ()
    no_compile: Annotated[bool, _describe_cache("Refuse a module that is in no bundle and no cache.")] = False

    autotune_budget: Annotated[
        float, _describe_tuning("Seconds of timing candidates for one module. 0 turns it off.")
    ] = AutotuneSettings.budget_seconds
    autotune_threshold: Annotated[
        float, _describe_tuning("Leave untuned what takes fewer seconds of a run. 0 times every candidate.")
    ] = AutotuneSettings.threshold_seconds

    max_module_bytes: Annotated[
        ByteSize, _describe_limit("A module, and the modules that one session is sending at once.")
    ] = ByteSize(DEFAULT_LIMITS.max_module_bytes)
    max_instructions: Annotated[
        int, _describe_limit("Instructions in a module, counting a computation for each call of it.")
    ] = DEFAULT_LIMITS.max_instructions
    max_nesting_depth: Annotated[int, _describe_limit("Nesting of calls and of tuples.")] = (
        DEFAULT_LIMITS.max_nesting_depth
    )
    max_folded_bytes: Annotated[
        ByteSize, _describe_limit("The largest constant that is computed at compile time.", True)
    ] = ByteSize(CompileOptions.max_folded_bytes)
    max_compile_memory: Annotated[ByteSize, _describe_limit("The memory of one compile process.")] = ByteSize(16 * GIB)
    compile_timeout: Annotated[float, _describe_limit("Seconds for a compile, its upload and waiting included.")] = (
        600.0
    )
    run_timeout: Annotated[
        float, _describe_limit("Seconds from its start, for a run whose caller gives no timeout.")
    ] = 120.0
    max_run_timeout: Annotated[float, _describe_limit("The longest timeout that a caller may give a run.")] = 900.0
    cancel_grace: Annotated[
        float, _describe_limit("Seconds for a stopped kernel to end, or its worker is restarted.")
    ] = 10.0
    max_memory_per_client: Annotated[
        ByteSize, _describe_limit("A client's buffers and scratch on a device. 0 is 90% of the device.", True)
    ] = ByteSize(0)
    max_executable_bytes_per_client: Annotated[ByteSize, _describe_limit("A client's executables on a device.")] = (
        ByteSize(16 * GIB)
    )
    max_handles_per_client: Annotated[int, _describe_limit("A client's buffers and executables on a device.")] = (
        1_000_000
    )
    max_queued_requests: Annotated[int, _describe_limit("Calls that wait for one device.")] = 1024
    max_queued_requests_per_client: Annotated[int, _describe_limit("One client's calls that wait for a device.")] = 256
    max_queued_compiles: Annotated[int, _describe_limit("Compiles that wait or run.")] = 256
    max_queued_compiles_per_client: Annotated[
        int, _describe_limit("One client's compiles that wait or run, and likewise its uploads.")
    ] = 64
    max_sessions: Annotated[int, _describe_limit("Open sessions.")] = 1024
    max_sessions_per_client: Annotated[int, _describe_limit("Open sessions under one token or certificate.")] = 256
    session_idle_timeout: Annotated[
        float, _describe_limit("Seconds until an unused session of OpenSession, or a stalled call, ends.")
    ] = 300.0

    def __post_init__(self) -> None:
        for name, (_, info) in SETTING_FIELDS.items():
            value = getattr(self, name)
            if type(value) in (int, float) and not (value > 0 or (value == 0 and info.may_be_zero)):
                raise InvalidArgumentError(f"{name} cannot be {value}")
        if self.log_level not in LOG_LEVELS:
            raise InvalidArgumentError(f"log_level must be one of {', '.join(LOG_LEVELS)}, not {self.log_level!r}")

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Settings":
        """Parses `values` as decoded from JSON or TOML."""
        return Settings(**{name: _parse_setting(name, value) for name, value in values.items() if value is not None})

    def create_limit_error(self, limit_name: str, description: str, value: int | None = None) -> LimitError:
        return LimitError(f"{description}; the limit {limit_name} is {value or getattr(self, limit_name)}")

    def get_module_limits(self) -> ModuleLimits:
        common_names = {field.name for field in dataclasses.fields(ModuleLimits)} & SETTING_FIELDS.keys()
        return ModuleLimits(**{name: getattr(self, name) for name in common_names})

    def get_autotune_settings(self) -> AutotuneSettings:
        return AutotuneSettings(self.autotune_budget, self.autotune_threshold, self.cancel_grace)

    def get_cache_settings(self) -> CacheSettings:
        secret = self.remote_cache_secret_file
        return CacheSettings(
            directory=self.cache_dir if self.cache_size else None,
            memory_bytes=self.cache_memory,
            disk_bytes=self.cache_size,
            remote_url=self.remote_cache,
            remote_secret=secret.read_bytes().strip() if secret else b"",
            remote_timeout=self.remote_cache_timeout,
        )


SETTING_FIELDS: dict[str, tuple[Any, SettingInfo]] = {
    field.name: typing.get_args(field.type) for field in dataclasses.fields(Settings)
}


def _parse_setting(name: str, value: Any) -> Any:
    if name not in SETTING_FIELDS:
        raise InvalidArgumentError(f"there is no setting {name!r}")
    annotation = SETTING_FIELDS[name][0]
    value_type = next(iter(typing.get_args(annotation)), annotation)
    if typing.get_origin(annotation) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_parse_value(name, value_type, item) for item in items)
    return _parse_value(name, value_type, value)


def _parse_value(name: str, value_type: Any, value: Any) -> Any:
    if value_type is ByteSize:
        return parse_size(str(value))
    if value_type is Path and isinstance(value, str | os.PathLike):
        return Path(value).expanduser()
    if type(value) is value_type or (value_type is float and type(value) is int):
        return value_type(value)
    raise InvalidArgumentError(f"{name} must be of type {value_type.__name__}, not {value!r}")
