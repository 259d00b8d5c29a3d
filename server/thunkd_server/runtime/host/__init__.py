"""Runs executables on the CPU."""
