"""Choosing configs by measurement, and the self-test: both run executables in a process of their own."""
