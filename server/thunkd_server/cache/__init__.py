"""The ahead-of-time cache of serialized executables."""
