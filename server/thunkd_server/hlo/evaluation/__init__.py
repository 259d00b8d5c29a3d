"""The semantics of each opcode, implemented in NumPy."""
