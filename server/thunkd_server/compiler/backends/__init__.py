"""The backends that can compute an instruction on a GPU, and the passes that choose among their configs."""
