"""Dots and convolutions as GEMMs: their shapes, their operands as strided views, and their pre-fusion rewrites."""
