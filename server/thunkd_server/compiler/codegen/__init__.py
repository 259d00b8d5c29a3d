"""From a fusion to PTX or host machine code."""
