"""FlashAttention-style fusion of attention and its gradient, matched by dataflow, so the score matrix is never
materialized.

No formula is pattern-matched. Any elementwise function of dots with a small contracting size is recomputed, tile by
tile, inside the kernel of each dot that consumes it.
"""
