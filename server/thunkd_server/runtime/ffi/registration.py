"""Loads and registers the manifests' custom calls in a device's process."""

from functools import partial

from thunkd_server.executable.custom_calls import get_call_target_name
from thunkd_server.executable.target import Target
from thunkd_server.runtime.ffi.handlers import LoadedHandler, create_host_call
from thunkd_server.runtime.ffi.manifest import CustomCallManifest


def register_custom_calls(manifest: CustomCallManifest, target: Target) -> None:
    """Call before loading any executable. Raises if a handler or kernel of `manifest` cannot be loaded."""
    (_register_on_gpu if target.is_gpu else _register_on_host)(manifest)


def _register_on_host(manifest: CustomCallManifest) -> None:
    from thunkd_server.runtime.host.custom_calls import FFI_HANDLERS

    for name, handler in manifest.handlers.items():
        if handler.host:
            loaded = LoadedHandler(handler.library, handler.host)
            FFI_HANDLERS[get_call_target_name(name)] = partial(create_host_call, loaded, handler.fills_results)


def _register_on_gpu(manifest: CustomCallManifest) -> None:
    from thunkd_server.runtime.cuda.custom_calls import CUSTOM_CALL_REGISTRY
    from thunkd_server.runtime.ffi.gpu import FfiCallHandler, PtxCallHandler, PtxKernel

    for name, handler in manifest.handlers.items():
        if handler.gpu:
            loaded = LoadedHandler(handler.library, handler.gpu)
            CUSTOM_CALL_REGISTRY[get_call_target_name(name)] = partial(FfiCallHandler, loaded, handler.fills_results)
    for name, kernel in manifest.kernels.items():
        CUSTOM_CALL_REGISTRY[get_call_target_name(name)] = partial(PtxCallHandler, PtxKernel(kernel))
