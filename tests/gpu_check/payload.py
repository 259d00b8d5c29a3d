"""Builds the archive that `make gpu-check` takes to a machine with no network: packages and the two corpora."""

import argparse
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_TOTAL_BYTES = 60_000_000  # of the archive and the tracked files together

# These come with JAX, PyTorch and a CUDA toolkit, which also has the libdevice of nvidia-nvvm.
PREINSTALLED_PACKAGES = {
    "cuda-bindings",
    "grpcio",
    "ml-dtypes",
    "numpy",
    "nvidia-nvjitlink",
    "nvidia-nvvm",
    "protobuf",
    "rich",
    "safetensors",
    "scipy",
    "typer",
}
UNIMPORTED_PACKAGES = {"obstore"}
EXTRA_PACKAGES = ["nvmath-python", "nccl4py", "cachetools", "cffi", "pycparser"]  # cffi is for cryptography
UNIMPORTED_FILES = ["**/*.pxd", "**/*.pyx", "**/*.pyi", "llvmlite/tests", "nvmath/device", "nvmath/distributed"]
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def list_requirements():
    requirements = []
    for dependency in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = dependency.partition(";")[0]
        name = re.match(r"[\w.-]+", requirement)[0]
        if name.startswith("grpcio-"):
            # These reject a grpcio or a protobuf older than themselves, so take the oldest.
            requirements.append(requirement.replace(">=", "=="))
        elif name not in PREINSTALLED_PACKAGES | UNIMPORTED_PACKAGES:
            requirements.append(requirement)
    return requirements + EXTRA_PACKAGES


def install_packages(site_directory, python_version):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += ["--python-version", python_version, *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*command, "--target", site_directory, *list_requirements()], check=True)
    for path in [path for pattern in UNIMPORTED_FILES for path in site_directory.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def copy_corpora(source_directory, output_directory):
    """Zip members are stored uncompressed, because xz then compresses across them."""
    output_directory.mkdir()
    for script in source_directory.glob("*.py"):
        shutil.copyfile(script, output_directory / script.name)
    for path in source_directory.glob("*.zip"):
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(output_directory / path.name, "w") as destination:
            for name in source.namelist():
                destination.writestr(name, source.read(name))


def write_archive(directory, archive_path):
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]
    with lzma.open(archive_path, "w", filters=filters) as stream, tarfile.open(fileobj=stream, mode="w") as archive:
        archive.add(directory, ".")


def count_tracked_bytes():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--corpora", type=Path, required=True, help="the directory with check.py and xla_corpus.py")
    parser.add_argument("--python-version", required=True, help="of the GPU machine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        install_packages(Path(directory, "site"), options.python_version)
        copy_corpora(options.corpora, Path(directory, "conformance"))
        write_archive(directory, options.archive)
    total_bytes = options.archive.stat().st_size + count_tracked_bytes()
    print(f"{options.archive} and the tracked files take {total_bytes / 1e6:.1f} MB")
    if total_bytes > MAX_TOTAL_BYTES:
        sys.exit(f"that is above the limit of {MAX_TOTAL_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
