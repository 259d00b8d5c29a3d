"""Analysis and optimization of while loops and conditionals."""
