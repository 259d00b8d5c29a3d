"""Machine code on the device: the executables' kernels, and the runtime's own."""

from importlib import resources

from cuda.bindings import driver

from thunkd.errors import UnsupportedError
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.runtime.cuda.api import DriverError, Handle, Status, call_driver
from thunkd_server.runtime.cuda.context import CudaContext

# A driver older than the cubin's toolkit returns the second.
_CUBIN_LOAD_ERRORS = (Status.CUDA_ERROR_NO_BINARY_FOR_GPU, Status.CUDA_ERROR_INVALID_IMAGE)


class LoadedKernel:
    def __init__(self, gpu: CudaContext, code: KernelBinary) -> None:
        self._gpu = gpu
        self._name = code.name
        self._shared_bytes = 0
        self._module = _load_module(code)
        try:
            self.function = call_driver(driver.cuModuleGetFunction, self._module, code.name.encode())
        except DriverError:
            self.unload()
            raise

    def set_max_shared_memory(self, size: int) -> None:
        """Opts in to `size` bytes of dynamic shared memory."""
        if size > self._shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            try:
                call_driver(driver.cuFuncSetAttribute, self.function, limit, size)
            except DriverError as error:
                raise UnsupportedError(f"this GPU cannot give {self._name} {size:,} bytes of shared memory") from error
            self._shared_bytes = size

    def get_max_resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """The maximum count of co-resident blocks on the device."""
        blocks = call_driver(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, self.function, threads, shared_bytes)
        if not blocks:
            raise UnsupportedError(f"a block of {self._name} does not fit a multiprocessor of this GPU")
        return blocks * self._gpu.sm_count

    def unload(self) -> None:
        driver.cuModuleUnload(self._module)


def _load_module(code: KernelBinary) -> Handle:
    if code.binary:
        try:
            return call_driver(driver.cuModuleLoadData, code.binary)
        except DriverError as error:
            if error.status not in _CUBIN_LOAD_ERRORS or not code.ptx:
                raise
    return call_driver(driver.cuModuleLoadData, code.ptx.encode() + b"\0")


class KernelCache:
    """Loads each kernel once, and reference-counts it across executables."""

    def __init__(self, gpu: CudaContext) -> None:
        self._gpu = gpu
        self._loaded: dict[str, LoadedKernel] = {}
        self._reference_counts: dict[str, int] = {}
        self._helper_modules: dict[str, Handle] = {}
        self._helpers: dict[str, Handle] = {}

    def acquire(self, code: KernelBinary) -> LoadedKernel:
        if code.name not in self._loaded:
            self._loaded[code.name] = LoadedKernel(self._gpu, code)
        self._reference_counts[code.name] = self._reference_counts.get(code.name, 0) + 1
        return self._loaded[code.name]

    def release(self, code: KernelBinary) -> None:
        self._reference_counts[code.name] -= 1
        if not self._reference_counts[code.name]:
            del self._reference_counts[code.name]
            self._loaded.pop(code.name).unload()

    def get_helper(self, file_name: str, name: str) -> Handle:
        """A kernel from one of the PTX files beside this module."""
        if file_name not in self._helper_modules:
            ptx = resources.files(__package__).joinpath(file_name).read_text()
            self._helper_modules[file_name] = _load_module(KernelBinary(file_name, b"", ptx))
            self._gpu.cleanup.callback(driver.cuModuleUnload, self._helper_modules[file_name])
        if name not in self._helpers:
            self._helpers[name] = call_driver(
                driver.cuModuleGetFunction, self._helper_modules[file_name], name.encode()
            )
        return self._helpers[name]
