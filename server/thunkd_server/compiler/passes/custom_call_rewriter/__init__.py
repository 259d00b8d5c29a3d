"""Rewrites linear algebra, FFTs and registered custom calls as library calls."""
