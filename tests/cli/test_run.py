import io
import json
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.cli.modules import make_difference, make_two_stages
from tests.service import modules
from tests.service.fixtures import server  # noqa: F401
from tests.support.run import get_device, parse_hlo
from thunkd.errors import InvalidArgumentError
from thunkd_proto.dtypes import ELEMENT_TYPES, DType
from thunkd_server.hlo import comparison
from thunkd_server.tools.inputs import convert_for_npy, load_inputs
from thunkd_server.tools.modules import get_arguments

X, Y = np.float32([5, 7]), np.float32([1, 2])
HOST = ("--device", "host:0")


@pytest.fixture(autouse=True)
def files(thunkd, write):
    write("difference.hlo", make_difference())
    np.save("x.npy", X.astype(">f4"))
    np.save("y.npy", Y)
    np.save("wide.npy", X.astype(np.float64))
    np.save("long.npy", np.zeros(3, np.float32))
    np.save("objects.npy", np.array([{}, {}]))
    np.savez("ordered.npz", X, Y)
    np.savez_compressed("named.npz", y=Y, x=X)
    np.savez("misspelt.npz", x=X, z=Y)
    safetensors.numpy.save_file({"params['y']": Y}, "weights.safetensors")
    safetensors.numpy.save_file({"1": Y, "0": X}, "numbered.safetensors")
    safetensors.numpy.save_file({"a": Y, "b": X}, "unordered.safetensors")


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy y.npy",
        "ordered.npz",
        "named.npz",
        "weights.safetensors x.npy",
        "numbered.safetensors",
        "wide.npy y.npy --cast",
    ],
)
def test_inputs_reach_their_arguments(thunkd, inputs):
    assert "result 0: f32[2]  4 5" in thunkd("run", "difference.hlo", *inputs.split(), *HOST, "-o", "results.npz").out
    assert np.load("results.npz")["arr_0"].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("x.npy", "no input for argument 1 (params['y']); --random"),
        ("ordered.npz x.npy", "takes 2 arrays, and 3 are given"),
        ("named.npz weights.safetensors", "is given twice"),
        ("wide.npy y.npy", "wide.npy is f64[2], and argument 0 (x) must be f32[2]; --cast"),
        ("long.npy y.npy --cast", "long.npy is f32[3], and argument 0 (x) must be f32[2]"),
        ("misspelt.npz", "'z' is neither the name nor the position of an argument"),
        ("unordered.safetensors", "'a' is neither the name nor the position of an argument"),
        ("objects.npy y.npy", "is not a .npy file of numbers"),
        ("difference.hlo", "an input is a .npy, .npz or .safetensors file"),
    ],
)
def test_invalid_inputs_are_rejected(thunkd, inputs, reason):
    assert reason in thunkd("run", "difference.hlo", *inputs.split(), code=2).err


@pytest.mark.parametrize("name", ["x.npy", "named.npz", "numbered.safetensors"])
def test_a_corrupt_input_gives_a_typed_error(name):
    arguments, original, rng = get_arguments(parse_hlo(make_difference())), Path(name).read_bytes(), random.Random(1)
    rejected_count = 0
    for trial in range(300):
        offset = rng.randrange(len(original))
        Path(name).write_bytes(
            original[:offset] if trial < 30 else original[:offset] + rng.randbytes(1) + original[offset + 1 :]
        )
        try:
            load_inputs(arguments, [Path(name)], randomize_missing=True, cast=False, seed=0)
        except InvalidArgumentError:
            rejected_count += 1
    assert rejected_count > 100


def test_bfloat16_from_numpy_and_safetensors(thunkd, write):
    np.save("x.npy", X.astype(ml_dtypes.bfloat16))
    safetensors.numpy.save_file({"y": Y.astype(ml_dtypes.bfloat16)}, "y.safetensors")
    report = thunkd("run", write("narrow.hlo", make_difference("bf16")), "x.npy", "y.safetensors", *HOST, "--json").json
    assert report["results"] == [{"type": "bf16[2]", "size": 2, "first": [4, 5]}]


def test_random_inputs_follow_the_seed(thunkd):
    runs = [thunkd("run", "difference.hlo", "--seed", seed, *HOST, "--json").json["results"] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_nan_and_infinity_are_valid_json_and_pass_the_check(thunkd):
    np.savez("special.npz", np.float32([np.nan, np.inf]), Y)
    report = thunkd("run", "difference.hlo", "special.npz", *HOST, "--check", "--json").json
    assert (report["results"][0]["first"], report["check"]["passed"]) == (["nan", "inf"], True)


@pytest.mark.parametrize("wrong", [5.01, np.nan, np.inf])
def test_the_check_finds_one_wrong_element(thunkd, monkeypatch, wrong):
    monkeypatch.setattr(comparison, "evaluate_module", lambda module, arrays: [np.float32([4, wrong])])
    output = thunkd("run", "difference.hlo", "ordered.npz", *HOST, "--check", code=1).out
    assert "result 0 differs in 1 of 2 elements; at [1] it is 5.0" in output


def test_check_time_and_profile(thunkd, write, device):
    module = write("m.hlo", make_two_stages().replace("600", "40"))
    flags = ["--device", get_device(device).name, "--check", "--time", "--runs", 2, "--profile", "trace.json"]
    report = thunkd("run", module, *flags, "--json").json
    assert report["check"]["passed"]
    assert 0 < report["time"]["min_seconds"] <= report["time"]["median_seconds"]
    events = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    kernels = [event for event in events if event["cat"] == "kernel"]
    assert len(kernels) == report["launches"]
    assert kernels[-1]["args"]["source"] == ["model.py:2"]
    assert kernels[-1]["ts"] == pytest.approx(sum(event["dur"] for event in kernels[:-1]))


def test_donated_arguments_are_uploaded_for_each_timed_run(thunkd, write, server):  # noqa: F811
    module = write("m.hlo", modules.make_affine(size=2, donate=True))
    for device_flags in (HOST, ("--address", server.address)):
        report = thunkd("run", module, "ordered.npz", *device_flags, "--time", "--runs", 3, "--check", "--json").json
        assert (report["results"][0]["first"], report["time"]["runs"]) == ([11, 16], 3)


def test_a_timeout_stops_an_endless_loop(thunkd, write):
    np.savez("endless.npz", np.uint32(1), np.int64(-1))
    result = thunkd("run", write("m.hlo", modules.LOOP), "endless.npz", *HOST, "--timeout", 0.1, code=1)
    assert "stopped after 0.1 s" in result.err


def list_edge_values(dtype):
    if dtype is DType.PRED:
        return np.array([False, True])
    if dtype.is_integer:
        return np.array([int(dtype.limits.min), int(dtype.limits.max), 1], dtype.numpy)
    limits = dtype.component.limits
    values = [float(limits.min), float(limits.max), float(limits.smallest_subnormal), -0.0, np.nan]
    return np.array(values + [np.inf] * (dtype is not DType.F8E4M3FN)).astype(dtype.numpy)


def test_every_element_type_round_trips_through_the_output_file(thunkd, write):
    arrays = [list_edge_values(dtype) for dtype in ELEMENT_TYPES]
    types = [f"{dtype}[{array.size}]" for dtype, array in zip(ELEMENT_TYPES, arrays, strict=True)]
    module = write("identity.hlo", modules.make_identity(*types))
    np.savez("first.npz", *map(convert_for_npy, arrays))
    thunkd("run", module, "first.npz", *HOST, "-o", "second.npz")
    loaded = load_inputs(
        get_arguments(parse_hlo(module.read_text())), [Path("second.npz")], randomize_missing=False, cast=False, seed=0
    )
    assert [(array.dtype, array.tobytes()) for array in loaded] == [(array.dtype, array.tobytes()) for array in arrays]
    stored = dict(zip(ELEMENT_TYPES, np.load("second.npz").values(), strict=True))
    assert stored[DType.F8E5M2][:2].tolist() == [-57344, 57344]
    assert stored[DType.S4].tolist() == [-8, 7, 1]


def load_input(array, type_name, cast=True):
    np.save("input.npy", array)
    arguments = get_arguments(parse_hlo(modules.make_identity(f"{type_name}[{','.join(map(str, array.shape))}]")))
    return load_inputs(arguments, [Path("input.npy")], randomize_missing=False, cast=cast, seed=0)[0]


@pytest.mark.parametrize(
    ("array", "type_name", "reason"),
    [
        (np.int64([1, 3_000_000_000]), "s32", r"3000000000 at index \[1\] is not an integer from -2147483648 to"),
        (np.int8([[0], [-1]]), "u64", r"-1 at index \[1, 0\] is not an integer from 0"),
        (np.uint64([2**63]), "s64", "is not an integer from"),
        (np.float64([2.0**63]), "s64", "is not an integer from"),
        (np.float32([1.5]), "s32", "1.5 .* is not an integer"),
        (np.array(np.nan), "u8", "nan .* is not an integer"),
        (np.int32([8]), "s4", "from -8 to 7"),
        (np.int32([2]), "pred", "from 0 to 1"),
        (np.int32([2**24 + 1]), "f32", "no exact value in f32"),
        (np.int64([2**63 - 1]), "f64", "no exact value in f64"),
        (np.int32([70000]), "f16", "no exact value in f16"),
        (np.float64([1e300]), "f32", "outside the range of f32"),
        (np.float32([500]), "f8e4m3fn", "outside the range"),
        (np.float32([np.inf]), "f8e4m3fn", "outside the range"),
        (np.float64([1e-60]), "f32", "underflows to 0 in f32"),
        (np.complex64([1 + 1j]), "f32", "imaginary part"),
        (np.complex128([1 + 1e300j]), "c64", "outside the range"),
    ],
)
def test_cast_rejects_a_value_that_it_would_change(array, type_name, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        load_input(array, type_name)


@pytest.mark.parametrize("source", ELEMENT_TYPES, ids=str)
def test_cast_converts_between_all_types(source):
    array = convert_for_npy(np.float32([0, 1]).astype(source.numpy))
    for dtype in ELEMENT_TYPES:
        result = load_input(array, dtype)
        assert (result.dtype, result.tolist()) == (dtype.numpy, [0, 1])


def test_cast_rounds_floats_and_keeps_extreme_integers():
    assert load_input(np.float64([0.1, -np.inf]), "f32").tolist() == [np.float32(0.1), -np.inf]
    assert load_input(np.float64([-(2.0**63)]), "s64").tolist() == [-(2**63)]
    assert load_input(np.uint64([2**63 - 1]), "s64").tolist() == [2**63 - 1]
    assert load_input(np.float32([1.1]), "f8e5m2").tolist() == [1]
    with pytest.raises(InvalidArgumentError, match="no exact value in f8e5m2; --cast rounds it"):
        load_input(np.float32([1.1]), "f8e5m2", cast=False)


@pytest.mark.parametrize("saved_type", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("cast", [False, True])
def test_a_one_byte_type_that_numpy_saved_without_a_name_is_rejected(saved_type, cast):
    with pytest.raises(InvalidArgumentError, match="save s4 as int8, u4 as uint8 and an 8-bit float as float32"):
        load_input(np.ones(2, getattr(ml_dtypes, saved_type)), "f8e4m3fn", cast)


def test_an_output_name_of_another_format_is_rejected(thunkd):
    assert "writes a .npz archive" in thunkd("run", "difference.hlo", "-o", "result.npy", code=2).err


def test_an_input_larger_than_memory_is_an_out_of_memory_error(thunkd, write):
    module = write("large.hlo", modules.make_identity(f"f32[{2**37}]"))
    assert thunkd("run", module, *HOST, "--json", code=1).json["error"]["type"] == "OutOfMemoryError"


def create_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.mark.parametrize("command", ["run", "inspect"])
@pytest.mark.parametrize(
    ("content", "description"),
    [
        pytest.param(make_difference().encode("utf-16"), "UTF-16 text", id="utf-16"),
        pytest.param(make_difference().encode("utf-16-be"), "UTF-16 text", id="utf-16 without a BOM"),
        pytest.param(make_difference().encode("utf-32"), "UTF-32 text", id="utf-32"),
        pytest.param(b"\x08\x0a\x12\x07pytorch\x1a\x032.9\x3a\x00", "an ONNX model", id="onnx"),
        pytest.param(create_zip({"model/data/0": "", "model/archive_format": "pt2"}), "a PyTorch export", id="pt2"),
        pytest.param(create_zip({"arr_0.npy": ""}), "a zip archive", id="npz"),
    ],
)
def test_a_file_of_another_format_is_named(thunkd, command, content, description):
    Path("model").write_bytes(content)
    assert f"model: this is {description}" in thunkd(command, "model", code=2).err


def test_a_bundle_is_named(thunkd):
    thunkd("prebuild", "difference.hlo", "--target", "host", "-o", "model.bundle")
    for command in ("run", "inspect"):
        assert "model.bundle: this is a thunkd bundle" in thunkd(command, "model.bundle", code=2).err
