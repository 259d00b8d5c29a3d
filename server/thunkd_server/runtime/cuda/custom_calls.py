"""GPU custom calls: the handler interface, and the registry of handlers by call target."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from cuda.bindings import driver

from thunkd.errors import OutOfMemoryError, UnsupportedError
from thunkd_server.executable.collectives import COLLECTIVE_CALL_TARGETS, DEVICE_ID_CALL_TARGET
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext


class CustomCallHandler(ABC):
    """A custom call, specialized for one thunk's types and settings. It may be enqueued with any addresses."""

    capturable = False
    """Whether to attempt stream capture. If capture fails, the call runs on the stream."""

    fills_results = False
    """If False, the results and the workspace are zeroed first, so that no stale data leaks."""

    @abstractmethod
    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        """Enqueues the call on `stream`. Raises ExecutionError on failure."""

    def connect(self) -> None:  # noqa: B027
        """Creates a collective's communicator. Called before each run, outside stream capture."""

    def close(self) -> None:  # noqa: B027
        """Releases plans and descriptors. Call only after the enqueued work has completed."""


HandlerFactory = Callable[[CudaContext, CustomCallThunk], CustomCallHandler]
"""Called at load. It may read the thunk's types, sizes and settings, but not its slices' offsets."""


def _create_lazy_factory(module_name: str, class_name: str, package: str = "nvmath-python") -> HandlerFactory:
    def import_and_create(gpu: CudaContext, thunk: CustomCallThunk) -> CustomCallHandler:
        try:
            handler_class = getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)
        except ImportError as error:
            raise create_missing_library_error(package, error) from error
        return handler_class(gpu, thunk)

    return import_and_create


_SOLVERS = ("potrf", "getrf", "geqrf", "orgqr", "ormqr", "trsm", "gtsv", "syevd", "sytrd", "gesvd", "gesvdj")

CUSTOM_CALL_REGISTRY: dict[str, HandlerFactory] = {
    "fft": _create_lazy_factory("cufft", "FftPlan"),
    CONVOLUTION_CALL_TARGET: _create_lazy_factory("convolution", "CudnnConvolutionHandler"),
    "random-seed": _create_lazy_factory("seed", "RandomSeedHandler"),
    **dict.fromkeys(
        (*COLLECTIVE_CALL_TARGETS, DEVICE_ID_CALL_TARGET),
        _create_lazy_factory("nccl", "NcclCollectiveHandler", "nccl4py"),
    ),
    **dict.fromkeys(_SOLVERS, _create_lazy_factory("solvers", "SolverHandler")),
    **dict.fromkeys(("geqp3", "gehrd", "geev", "gees"), _create_lazy_factory("host_fallback", "HostFallback")),
}
"""By call target. The server adds the registered custom calls before it loads any executable."""


def create_handler(gpu: CudaContext, thunk: CustomCallThunk) -> CustomCallHandler:
    if thunk.routine not in CUSTOM_CALL_REGISTRY:
        raise UnsupportedError(f"this server has no routine {thunk.routine!r} for a GPU")
    return CUSTOM_CALL_REGISTRY[thunk.routine](gpu, thunk)


class LibraryWorkspace:
    """The thunk's workspace, whose size the compiler estimated, or a private allocation if `required_bytes` is larger.

    In either case executions of one thunk never overlap, since all of them write the thunk's workspace.
    """

    def __init__(self, thunk: CustomCallThunk, required_bytes: int) -> None:
        self.size = max(required_bytes, thunk.workspace.size)
        self.address = (
            int(call_driver(driver.cuMemAlloc, required_bytes)) if required_bytes > thunk.workspace.size else 0
        )

    def close(self) -> None:
        if self.address:
            driver.cuMemFree(self.address)


@contextmanager
def convert_library_errors(library: str, operation: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Converts the `errors` that `library` raises while planning `operation` into thunkd's errors."""
    try:
        yield
    except errors as error:
        if "ALLOC_FAILED" in str(error) or "ALLOCATION_FAILED" in str(error):
            raise OutOfMemoryError(f"{library} ran out of memory for {operation}") from error
        raise UnsupportedError(f"{library} refuses {operation}: {error}") from error
    except RuntimeError as error:  # the library, or a function in it, was not found
        raise create_missing_library_error(library, error) from error


def destroy_ignoring_errors(errors: tuple[type[Exception], ...], destroy: Callable[[int], None], handle: int) -> None:
    """Calls `destroy(handle)`, ignoring `errors`: after a device fault even that call fails."""
    with suppress(*errors):
        destroy(handle)


def create_missing_library_error(name: str, reason: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"this program needs {name}, which cannot be loaded ({reason}); "
        "install thunkd's `cuda` extra: pip install 'thunkd[cuda]'"
    )
