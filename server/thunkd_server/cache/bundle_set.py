"""The bundles that a server was started with."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from thunkd.errors import InvalidArgumentError, UnsupportedError
from thunkd_server.cache.bundle import Bundle, BundleEntry
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.cache.signing import read_public_key
from thunkd_server.executable.serialization import read_summary
from thunkd_server.executable.target import CompileOptions, Target

log = logging.getLogger(__name__)

__all__ = ["BundleEntry", "BundleSet"]


class BundleSet:
    """Rejects a bundle that is corrupt, has an invalid signature, or is compatible with none of `device_targets`."""

    def __init__(self, paths: Iterable[Path], public_key_paths: Iterable[Path], device_targets: Sequence[Target]):
        keys = [read_public_key(path) for path in public_key_paths]
        self._bundles = [Bundle(path, keys, takes_snapshot=True) for path in paths]
        self._index: dict[tuple[str, str | None], list[BundleEntry]] = defaultdict(list)
        for bundle in self._bundles:
            _check_targets(bundle, device_targets)
            for entry in bundle.entries:
                self._index_entry(entry)

    def find_entry(
        self,
        target: Target,
        options: CompileOptions,
        *,
        digest: str | None = None,
        fingerprint: str | None = None,
        name: str | None = None,
    ) -> BundleEntry | None:
        """Returns the best entry that `target` can run.

        A deterministic build also satisfies a non-deterministic request.
        """

        def get_priority(entry: BundleEntry) -> tuple[bool, int]:
            return entry.deterministic == options.deterministic, len(entry.target.features)

        for lookup in (("digest", digest), ("fingerprint", fingerprint), ("name", name)):
            compatible = [
                entry
                for entry in self._index.get(lookup, ())
                if describe_incompatibility(entry.target, target) is None
                and entry.deterministic >= options.deterministic
            ]
            if compatible:
                return max(compatible, key=get_priority)
        return None

    def list_entries(self, target: Target) -> list[BundleEntry]:
        """Returns the entries that `find_entry` can return for `target`."""
        return [
            entry
            for bundle in self._bundles
            for entry in bundle.entries
            if self.find_entry(target, entry.options, fingerprint=entry.fingerprint) is entry
        ]

    def check_families(self, target: Target, device: DeviceProfile) -> None:
        """Raises UnsupportedError if an entry that the device would load needs a family that it cannot use."""
        for entry in self.list_entries(target) if device.disabled_families else ():
            for family in read_summary(entry.bundle.read_blob(entry.executable)).kernel_families:
                if reason := device.disabled_families.get(family):
                    raise UnsupportedError(
                        f"the bundle {entry.bundle.path} needs {family} kernels, which {device.name} cannot use: "
                        f"{reason}; build it with `thunkd prebuild --disable-family {family}`"
                    )

    def close(self) -> None:
        for bundle in self._bundles:
            bundle.close()

    def _index_entry(self, entry: BundleEntry) -> None:
        self._index["fingerprint", entry.fingerprint].append(entry)
        for digest in entry.digests:
            self._index["digest", digest].append(entry)
        for name in entry.names:
            same_name_entries = self._index["name", name]
            if same_name_entries and same_name_entries[0].fingerprint != entry.fingerprint:
                raise InvalidArgumentError(
                    f"the name {name!r} means different modules in "
                    f"{same_name_entries[0].bundle.path} and {entry.bundle.path}"
                )
            same_name_entries.append(entry)


def describe_incompatibility(build_target: Target, device: Target) -> str | None:
    """Returns why code compiled for `build_target` cannot run on `device`, or None if it can."""
    if build_target.name != device.name:
        return f"it is for {build_target.name}, not {device.name}"
    if build_target.triple != device.triple:
        return f"it is for {build_target.triple}, not {device.triple}"
    if missing := sorted(set(build_target.features) - set(device.features)):
        return f"it needs CPU features that this machine lacks: {', '.join(missing)}"
    return None


def _check_targets(bundle: Bundle, devices: Sequence[Target]) -> None:
    build_targets = list(dict.fromkeys(entry.target for entry in bundle.entries))
    unsupported_devices = [
        device for device in devices if all(describe_incompatibility(target, device) for target in build_targets)
    ]
    target_names = ", ".join(sorted({target.name for target in build_targets})) or "nothing"
    if len(unsupported_devices) == len(devices):
        same_name_reasons = (
            describe_incompatibility(target, device)
            for target in build_targets
            for device in devices
            if target.name == device.name
        )
        device_names = ", ".join(dict.fromkeys(device.name for device in devices))
        reason = next(same_name_reasons, f"it was built for {target_names}, and the devices here are {device_names}")
        raise UnsupportedError(f"the bundle {bundle.path} cannot run on this server: {reason}")
    for device in unsupported_devices:
        if device.is_gpu:
            log.warning("the bundle %s has nothing for %s, only for %s", bundle.path, device.name, target_names)
