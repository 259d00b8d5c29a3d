"""SPMD lowering of multi-device modules: every device runs the same program on its shard of each array."""
