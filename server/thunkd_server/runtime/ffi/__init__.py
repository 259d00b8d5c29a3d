"""Registered custom calls: XLA FFI handlers and PTX kernels."""
