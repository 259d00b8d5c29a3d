"""FlashAttention-style kernels: they compute scores by tile, reduce them by row and multiply by them, without
materializing them.
"""
