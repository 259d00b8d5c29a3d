"""The version of XLA's FFI that thunkd reports, and those that it accepts."""

import ctypes

import pytest

from thunkd.errors import UnsupportedError
from thunkd_server.runtime.ffi.api import FFI_API
from thunkd_server.runtime.ffi.handlers import LoadedHandler


def test_the_function_table_has_the_size_and_version_of_the_headers(operator_folder):
    library = ctypes.CDLL(str(operator_folder / "librotate.so"))
    assert ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("MatchesHeaders", library))(FFI_API.address)


@pytest.mark.parametrize("version", ["0.0", "0.7", "1.2"])
def test_a_handler_outside_the_supported_versions_is_rejected(operator_folder, version):
    with pytest.raises(UnsupportedError, match=f"version {version} of XLA's FFI, and thunkd supports 0.1 to 0.6"):
        LoadedHandler(operator_folder / "librotate.so", f"Version{version.replace('.', '_')}")


def test_a_handler_of_an_older_minor_version_is_loaded(operator_folder):
    assert LoadedHandler(operator_folder / "librotate.so", "Version0_1").function
