"""Kernels for dots, convolutions and attention, with their operands and epilogues fused."""
