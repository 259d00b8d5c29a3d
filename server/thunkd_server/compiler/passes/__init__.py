"""HLO passes that legalize any module to the core opcodes that code generation supports."""
