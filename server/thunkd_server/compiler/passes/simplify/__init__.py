"""Algebraic simplification rules for core HLO. Each preserves NaN, signed zero, overflow and rounding behaviour."""
