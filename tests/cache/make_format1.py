"""Writes the backward-compatibility bundle for test_format1.py: `python -m tests.cache.make_format1`.

Once a release has shipped with the bundle, never regenerate it. A new format gets a new sibling directory.
"""

import shutil
import tempfile
from pathlib import Path

from tests.cache.samples import write_key_pair
from thunkd_server.cli.main import main

FORMAT1_DIRECTORY = Path(__file__).with_name("format1")
BUNDLE_PATH = FORMAT1_DIRECTORY / "models.bundle"
PUBLIC_KEY_PATH = FORMAT1_DIRECTORY / "public.pem"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _, private_key, public_key = write_key_pair(Path(scratch))
        flags = ["--target=sm_90", "--target=x86-64", f"--sign={private_key}", f"--cache-dir={scratch}"]
        try:
            main(["prebuild", str(FORMAT1_DIRECTORY), f"--output={BUNDLE_PATH}", *flags])
        except SystemExit as done:
            if done.code:
                raise
        shutil.copyfile(public_key, PUBLIC_KEY_PATH)
