"""Executes PTX text with NumPy, each instruction across the threads of many blocks at once."""
