"""Fusion emitters: one module for each mapping of a fusion's elements to threads."""
