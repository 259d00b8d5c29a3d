"""Schedule, alias analysis, copy insertion and buffer assignment."""
