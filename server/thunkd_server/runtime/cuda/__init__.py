"""Runs executables on an NVIDIA GPU, through the driver API."""
