"""Runs executables on a device."""
