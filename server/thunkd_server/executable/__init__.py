"""Executables as plain data. This package depends on neither HLO nor LLVM."""
