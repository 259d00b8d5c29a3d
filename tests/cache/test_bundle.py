import contextlib
import json
import random
import zipfile

import pytest

from tests.cache.samples import DEFAULT_OPTIONS, SM_90, make_digest, make_executable, write_bundle, write_key_pair
from thunkd.errors import CorruptExecutableError, Error, InvalidArgumentError, UnsupportedError
from thunkd_server.cache import bundle, keys
from thunkd_server.cache.bundle_set import BundleSet
from thunkd_server.executable.target import CompileOptions, Target

MODULES = [("encoder", make_executable("shared", "first")), ("decoder", make_executable("second", "shared"))]


def make_host_target(*features, triple="x86_64-unknown-linux-gnu"):
    return Target("host", triple, "some-cpu", features)


@pytest.fixture
def models(tmp_path):
    return write_bundle(tmp_path / "models.bundle", MODULES)


def rewrite_archive(path, edit_members, compression=zipfile.ZIP_STORED):
    """Rewrites the archive at `path`, with valid checksums, after `edit_members` has modified its members."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit_members(members)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def read_entries(path, key_paths=(), device=SM_90):
    with contextlib.closing(BundleSet([path], key_paths, [device])) as bundle_set:
        return {entry.names: entry.read_serialized() for entry in bundle_set.list_entries(device)}


def test_executables_round_trip_byte_for_byte(models):
    assert read_entries(models) == {(name,): data for name, data in MODULES}


def test_a_shared_kernel_is_stored_once(models):
    assert models.read_bytes().count(b"<shared>" * 100) == 1


def test_the_bundle_is_independent_of_insertion_order(tmp_path):
    private, _, _ = write_key_pair(tmp_path)
    forwards = write_bundle(tmp_path / "a", MODULES, private)
    backwards = write_bundle(tmp_path / "b", MODULES[::-1], private)
    assert forwards.read_bytes() == backwards.read_bytes()


def test_found_by_name_fingerprint_or_digest_after_an_upgrade(models, monkeypatch):
    for module in (keys, bundle):
        monkeypatch.setattr(module, "get_compiler_version", lambda: "next")
    bundle_set = BundleSet([models], [], [SM_90])
    entry = bundle_set.find_entry(SM_90, DEFAULT_OPTIONS, name="encoder")
    assert entry.read_serialized() == MODULES[0][1]
    assert bundle_set.find_entry(SM_90, DEFAULT_OPTIONS, fingerprint=make_digest("encoder")) is entry
    assert bundle_set.find_entry(SM_90, DEFAULT_OPTIONS, digest=make_digest("file of encoder")) is entry
    assert bundle_set.find_entry(SM_90, DEFAULT_OPTIONS, name="other") is None
    assert bundle_set.find_entry(Target("sm_80"), DEFAULT_OPTIONS, name="encoder") is None


def test_a_request_for_determinism_is_never_met_without_it(models):
    bundle_set = BundleSet([models], [], [SM_90])
    deterministic = CompileOptions(deterministic=True)
    assert bundle_set.find_entry(SM_90, deterministic, name="encoder") is None
    assert bundle_set.find_entry(SM_90, deterministic, fingerprint=make_digest("encoder")) is None


def test_the_best_host_build_that_the_cpu_can_run_is_taken(tmp_path):
    builds = [make_host_target("sse2"), make_host_target("avx2", "sse2"), make_host_target("avx2", "avx512f", "sse2")]
    path = write_bundle(tmp_path / "b", [("model", make_executable("k", target=target)) for target in builds])
    machine = make_host_target("aes", "avx2", "sse2")
    assert [entry.target for entry in BundleSet([path], [], [machine]).list_entries(machine)] == [builds[1]]


@pytest.mark.parametrize(
    ("built", "device", "reason"),
    [
        (SM_90, Target("sm_80"), "built for sm_90, and the devices here are sm_80"),
        (SM_90, make_host_target("sse2"), "built for sm_90, and the devices here are host"),
        (
            make_host_target("avx512f", "sse2"),
            make_host_target("sse2"),
            "CPU features that this machine lacks: avx512f",
        ),
        (
            make_host_target(),
            make_host_target(triple="aarch64-unknown-linux-gnu"),
            "is for x86_64-unknown-linux-gnu, not aarch64",
        ),
    ],
)
def test_a_bundle_for_another_machine_is_rejected(tmp_path, built, device, reason):
    path = write_bundle(tmp_path / "b", [("model", make_executable("k", target=built))])
    with pytest.raises(UnsupportedError, match=reason):
        read_entries(path, device=device)


def test_an_unknown_format_is_rejected(models):
    rewrite_archive(models, lambda members: members.update({"format": b"thunkd bundle 2\n", "index.json": b"?"}))
    with pytest.raises(CorruptExecutableError, match="has format version 2, and this release reads version 1"):
        read_entries(models)


def test_one_name_for_two_modules_is_rejected(models, tmp_path):
    with bundle.create_bundle(tmp_path / "other") as writer:
        writer.add_executable(make_executable("third"), make_digest("something else"), False, ["encoder"])
        writer.write_bundle()
    with pytest.raises(InvalidArgumentError, match="'encoder' means different modules"):
        BundleSet([models, tmp_path / "other"], [], [SM_90])


def test_with_a_public_key_only_its_bundles_are_taken(models, tmp_path):
    private, private_path, public = write_key_pair(tmp_path)
    _, _, other_public = write_key_pair(tmp_path, "other")
    signed = write_bundle(tmp_path / "signed", MODULES, private)
    assert read_entries(signed, [other_public, public]) == read_entries(signed) == read_entries(models)
    with pytest.raises(InvalidArgumentError, match="is not signed"):
        read_entries(models, [public])
    with pytest.raises(InvalidArgumentError, match="signed with another key"):
        read_entries(signed, [other_public])
    with pytest.raises(InvalidArgumentError, match="is not an Ed25519 public key"):
        read_entries(signed, [private_path])


@pytest.mark.parametrize(("old", "new"), [(b"encoder", b"trojans"), (b"<shared>", b"<trojan>")])
def test_the_signature_covers_index_and_code(tmp_path, old, new):
    private, _, public = write_key_pair(tmp_path)
    signed = write_bundle(tmp_path / "signed", MODULES, private)
    rewrite_archive(
        signed, lambda members: members.update({name: data.replace(old, new) for name, data in members.items()})
    )
    with pytest.raises(Error, match=r"altered since|does not match its digest"):
        read_entries(signed, [public])


def test_compressed_members_are_rejected(models):
    rewrite_archive(models, lambda members: None, zipfile.ZIP_DEFLATED)
    with pytest.raises(CorruptExecutableError, match="is compressed"):
        read_entries(models)


@pytest.mark.parametrize("index", [[], {"built_by": "", "entries": [{}]}, {"built_by": "", "entries": 3}])
def test_a_malformed_index_is_rejected(models, index):
    rewrite_archive(models, lambda members: members.update({"index.json": json.dumps(index)}))
    with pytest.raises(CorruptExecutableError, match="index cannot be read"):
        read_entries(models)


def test_any_corruption_gives_a_typed_error_or_correct_executables(models):
    original, expected = models.read_bytes(), read_entries(models)
    rng = random.Random(7)
    rejected_count = 0
    for trial in range(600):
        offset = rng.randrange(len(original))
        models.write_bytes(
            original[:offset] if trial < 50 else original[:offset] + rng.randbytes(1) + original[offset + 1 :]
        )
        try:
            assert read_entries(models) == expected
        except CorruptExecutableError:
            rejected_count += 1
    assert rejected_count > 400


def test_replacing_the_file_does_not_disturb_an_open_bundle(models):
    bundle_set = BundleSet([models], [], [SM_90])
    write_bundle(models, [("encoder", make_executable("newer"))])
    assert bundle_set.find_entry(SM_90, DEFAULT_OPTIONS, name="encoder").read_serialized() == MODULES[0][1]


@pytest.mark.parametrize("has_temporary_directory", [True, False])
def test_overwriting_the_file_in_place_does_not_disturb_a_server(models, monkeypatch, has_temporary_directory):
    if not has_temporary_directory:
        monkeypatch.setattr("tempfile.tempdir", str(models.parent / "missing"))
    with contextlib.closing(BundleSet([models], [], [SM_90])) as bundle_set:
        models.write_bytes(b"overwritten")
        assert {entry.names: entry.read_serialized() for entry in bundle_set.list_entries(SM_90)} == {
            (n,): data for n, data in MODULES
        }
