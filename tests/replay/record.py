"""Compiles each module of a directory, and writes its thunk sequence with its PTX or host LLVM IR as text."""

import argparse
import hashlib
from pathlib import Path
from unittest import mock

import thunkd
from thunkd_server.compiler.codegen import llvm_backend
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.serialization import serialize_executable
from thunkd_server.executable.target import Target
from thunkd_server.hlo.fingerprint import compute_fingerprint
from thunkd_server.hlo.loader import load_module

TARGETS = {
    "sm_90": Target("sm_90"),
    "host": Target("host", "x86_64-unknown-linux-gnu", "x86-64-v3", ("avx", "avx2", "f16c", "fma")),
}


def format_thunk(thunk, depth=0):
    """Uses only stored values, so that the text survives the rename of a class or a field."""
    reads, writes = (
        [(buffer.allocation, buffer.offset, buffer.size) for buffer in buffers]
        for buffers in (thunk.get_read_slices(), thunk.get_write_slices())
    )
    yield f"{'  ' * depth}{thunk.kind} {thunk.label!r} reads {reads} writes {writes}"
    for child in thunk.get_children():
        yield from format_thunk(child, depth + 1)


def record_module(data, target):
    # Assembling takes most of a compile, and adds nothing that the text does not determine.
    with (
        mock.patch.object(llvm_backend, "compile_to_cubin", lambda name, ptx, target: KernelBinary(name, b"", ptx)),
        mock.patch.object(
            llvm_backend, "compile_to_object", lambda name, llvm_ir, *_: KernelBinary(name, b"", llvm_ir)
        ),
    ):
        try:
            module = load_module(data)
            header = f"fingerprint {compute_fingerprint(module)}"
            executable = compile_module(module, target)
        except thunkd.Error as error:
            return f"{type(error).__name__}\n"
    digest = hashlib.sha256(serialize_executable(executable)).hexdigest()
    lines = [
        header,
        *format_thunk(executable.thunks),
        *(code.ptx for code in executable.code),
        f"executable {digest}\n",
    ]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for path in sorted(options.module_directory.iterdir()):
        for target_name, target in TARGETS.items():
            text = record_module(path.read_bytes(), target)
            (options.output_directory / f"{path.stem}.{target_name}.txt").write_text(text)


if __name__ == "__main__":
    main()
